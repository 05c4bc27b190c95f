"""Known-failure files: on each line a case's name, and why the port differs there."""

import re
from difflib import get_close_matches
from pathlib import Path

from parity_tests.cases import CASES
from parity_tests.harness.errors import CouldNotRun
from parity_tests.harness.text_files import read_text

VERSION = 1
# A name may be pasted as pytest and JUnit XML show it, as in test_case[name].
_ENTRY = re.compile(r"(?:\S{0,200}?test_(?:case|search)\[)?([\w-]+)\]?(?:[\s:#=,;]+(.*))?")


def read_known_failures(path: Path) -> dict[str, str]:
    names = [case.name for case in CASES]
    reasons: dict[str, str] = {}
    for number, raw in enumerate(read_text(path).split("\n"), 1):
        line, where = raw.strip(), f"{path}, line {number}"
        if not line or line.startswith("#"):
            continue
        entry = _ENTRY.fullmatch(line)
        if entry is None:
            raise CouldNotRun(f"{where}: cannot read {line[:80]!r}. Write `case-name: reason`.")
        name, reason = entry[1].lower()[:80], entry[2]
        if name == "version":
            if reason != str(VERSION):
                raise CouldNotRun(f"{where}: only version {VERSION} is known. Upgrade amp-parity.")
        elif name.startswith("search-"):
            raise CouldNotRun(
                f"{where}: a search cannot be listed. List the cases that fail, "
                "and the search keeps clear of what they are about."
            )
        elif name not in names:
            close = get_close_matches(name, names, n=1)
            hint = f"Did you mean {close[0]}?" if close else "--json lists the names."
            raise CouldNotRun(f"{where}: there is no case {name}. {hint}")
        elif not reason:
            raise CouldNotRun(f"{where}: {name} has no reason. Write `{name}: why it differs`.")
        else:
            reasons[name] = reason
    return reasons
