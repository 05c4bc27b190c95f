"""`-k`: pytest's expressions, over the names that pytest gives our tests."""

import re
from collections.abc import Callable

from parity_tests.cases import Case
from parity_tests.errors import CouldNotRun
from parity_tests.ports.search.parts import Part

_OPERATORS = ("and", "or", "not", "(", ")")


def selector(expression: str) -> Callable[[Case | Part], bool]:
    words = re.findall(r"[()]|[^\s()]+", expression) or [""]

    def selects(item: Case | Part) -> bool:
        test = (
            "test_cases.py::test_case"
            if isinstance(item, Case)
            else "test_searches.py::test_search"
        )
        name = f"parity_tests/{test}[{item.name}]".lower()
        # Only operators and truth values are left, so nothing of the user's text is run.
        code = " ".join(word if word in _OPERATORS else str(word.lower() in name) for word in words)
        try:
            if re.search(r"(e|\)) \(|\( \)", code):  # a call, or an empty tuple
                raise SyntaxError
            return bool(eval(code))
        except SyntaxError:
            raise CouldNotRun(
                f"Cannot read -k {expression!r}. Join parts of names with and, or and not."
            ) from None

    return selects
