"""These are the kinds of file that only the test bed writes. Each is told by its format."""

import re
from pathlib import Path
from xml.etree import ElementTree

import msgspec

from python_ref._files.output import Kind

_LARGEST_REPORT = 2**28
_START_OF_A_PAGE = (
    rb'<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    rb'<meta name="viewport" [^\n]+\n<meta http-equiv="Content-Security-Policy" [^\n]+\n'
    # The pages of 0.1.0 do not say which command wrote them.
    rb'(<meta name="generator" content="amp-parity %s">\n)?<title>amp-parity: '
)


class _Formatted(msgspec.Struct):
    format: str


def _json(name: str, its_format: str) -> Kind:
    def recognises(file: Path) -> bool:
        try:
            return msgspec.json.decode(_content(file), type=_Formatted).format == its_format
        except (msgspec.DecodeError, ValueError, RecursionError):
            return False

    return Kind(name, recognises)


def page_of(command: str) -> Kind:
    start = re.compile(_START_OF_A_PAGE % command.encode())
    return Kind(f"a page of `{command}`", lambda file: bool(start.match(_content(file))))


def _is_our_junit(file: Path) -> bool:
    try:
        root = ElementTree.fromstring(_content(file))
    except (ElementTree.ParseError, ValueError, LookupError):
        return False
    suites = [(suite.tag, suite.get("name")) for suite in root]
    return (root.tag, root.attrib, suites) == ("testsuites", {}, [("testsuite", "amp-parity")])


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.stat().st_size <= _LARGEST_REPORT else b""


JUNIT = Kind("a JUnit report", _is_our_junit)
REPLAY = _json("a replay file", "amp-parity-replay")
VECTORS = _json("a file of vectors", "amp-parity-vectors")
JSON_OF = {
    command: _json(f"a report of `{command}`", f"amp-parity-{its_format}")
    for command, its_format in {
        "check": "report",
        "loop": "loop",
        "train": "training",
        "compare": "comparison",
        "bench": "bench",
    }.items()
}
