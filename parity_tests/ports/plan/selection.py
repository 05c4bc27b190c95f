"""`-k` selects by parts of names, which are joined with `and`, `or`, `not` and brackets."""

import re
from collections import deque

from parity_tests.errors import CouldNotRun

_END = ""


def matches(expression: str, name: str) -> bool:
    words = deque([*re.findall(r"[()]|[^\s()]+", expression), _END])
    mistake = f"Cannot read -k {expression!r}. Join parts of names with and, or and not."

    def either(closing: str) -> bool:
        alternatives = [term()]
        while (word := words.popleft()) != closing:
            if word == "and":
                alternatives[-1] &= term()
            elif word == "or":
                alternatives.append(term())
            else:
                raise CouldNotRun(mistake)
        return any(alternatives)

    def term() -> bool:
        word = words.popleft()
        if word in ("and", "or", ")", _END):
            raise CouldNotRun(mistake)
        if word == "(":
            return either(")")
        return not term() if word == "not" else word.lower() in name.lower()

    return len(words) == 1 or either(_END)
