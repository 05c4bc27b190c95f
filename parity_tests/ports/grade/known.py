"""Known failures: the cases in which a port differs on purpose, why, and exactly how."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Self

import msgspec

from parity_tests.cases import CASES, Case
from parity_tests.cases.case import EDITION
from parity_tests.errors import CouldNotRun
from parity_tests.output.text_files import MOST_CALLS, read_text
from parity_tests.protocol import ops, wire
from parity_tests.protocol.answers import Observation
from parity_tests.protocol.notation import text_of, values_in
from python_ref._files.output import Kind, Output, OutputError

VERSION = 2
FOUND = "found-"  # names an entry that has a program of its own
# By a call's index and a value's path: what the port answers, and a remark for the reader.
Pins = Mapping[tuple[int, str], tuple[str, str]]

# A name may be pasted as pytest and JUnit XML show it, as in test_case[name].
_ENTRY = re.compile(r"(?:\S{0,200}?test_(?:case|search)\[)?([\w-]+)\]?(?:[\s:#=,;]+(.*))?")
_PIN = re.compile(r"calls? +(\d{1,9})(?:-(\d{1,9}))?: *([^=#]+?) ?= ?([^=#]+)(?:#(.*))?", re.I)
_MOST_PINS = 1_000_000
_decode: wire.Decoder[ops.Op] = wire.Decoder(ops.Op)


@dataclass(frozen=True)
class Change:
    index: int
    path: str
    old: str


@dataclass(frozen=True)
class Entry:
    reason: str
    pins: Pins = field(default_factory=dict)  # all that differs from the oracle; none in version 1
    program: ops.Program = field(default_factory=list)
    comments: Sequence[str] = ()
    where: str = ""

    def changes(self, now: Pins, expected: Sequence[Observation]) -> list[Change]:
        """What is not pinned was the oracle's answer."""
        pinned = {(index, path.lower()): old for (index, path), (old, _) in self.pins.items()}
        paths = {(index, path.lower()): path for index, path in (*self.pins, *now)}
        changes = []
        for (index, key), path in sorted(paths.items()) if self.pins else ():
            if index < len(expected):
                oracle = text_of(values_in(expected[index]).get(path))
                old, new = pinned.get((index, key), oracle), now.get((index, path), [oracle])[0]
                if old.lower().split() != new.lower().split():
                    changes.append(Change(index, path, old))
        return changes


@dataclass(frozen=True)
class KnownFailures:
    """The content of a known-failures file. `read` and `write` are public."""

    entries: Mapping[str, Entry] = field(default_factory=dict)
    edition: int = EDITION  # of the cases that there were when it was written
    last_comments: Sequence[str] = ()

    @classmethod
    def read(cls, path: str | PathLike[str]) -> Self:
        return cls(*_Reader(Path(path)).read())

    def write(self, path: str | PathLike[str]) -> None:
        """Keeps the reasons and comments of a list that is there already."""
        output, known = self.output(Path(path)), self._as_listed()
        try:
            output.require_writable()
            if output.holds_earlier_output():
                known = known._with_the_words_of(self.read(path))
            blocks = [f"version: {VERSION}\nedition: {self.edition}"]
            blocks += ("\n".join(_lines(name, entry)) for name, entry in known.entries.items())
            blocks += filter(None, ["\n".join(known.last_comments)])
            output.write(("\n\n".join(blocks) + "\n").encode())
        except OutputError as error:
            raise CouldNotRun(str(error)) from None

    def output(self, path: Path) -> Output:
        return Output(path, Kind("a list of known failures", self._recognises))

    def for_cases(self, given: Iterable[Case]) -> Self:
        """Puts each entry under its case's own name, which a file may spell otherwise."""
        names = {_listed_name(case.name): case.name for case in given}
        return replace(self, entries={names.get(n, n): e for n, e in self.entries.items()})

    def renewed(self, entries: Iterable[tuple[str, Entry]]) -> Self:
        """In the old order, and with the comments of entries that are gone."""
        new, comments, ordered = dict(entries), list[str](), {}
        for name, old in self.entries.items():
            comments += old.comments
            if name in new:
                ordered[name], comments = replace(new.pop(name), comments=comments), []
        return type(self)(ordered | new, EDITION, [*comments, *self.last_comments])

    def own_cases(self) -> list[Case]:
        return [_case(name, entry) for name, entry in self.entries.items() if entry.program]

    def cases(self, given: Iterable[Case]) -> Iterator[Case]:
        by_name = {case.name: case for case in (*CASES.values(), *self.own_cases(), *given)}
        for name, entry in self.entries.items():
            if name not in by_name:
                close = get_close_matches(name, by_name, n=1)
                hint = f"Did you mean {close[0]}?" if close else "--json lists the names."
                raise CouldNotRun(f"{entry.where}: there is no case {name}. {hint}")
            if max(entry.pins, default=[0])[0] >= len(by_name[name].program):
                raise CouldNotRun(f"{entry.where}: {name} has fewer calls than are pinned.")
            yield by_name[name]

    def _as_listed(self) -> Self:
        entries = {_listed_name(name): entry for name, entry in self.entries.items()}
        if len(entries) < len(self.entries):
            raise CouldNotRun(
                "Two cases differ only in letter case, punctuation or after 80 characters, and "
                "so a list cannot tell them apart. Rename one."
            )
        return replace(self, entries=entries)

    def _with_the_words_of(self, old: Self) -> Self:
        """An entry that was not read from a file has only a generated reason."""
        reasons = {name: entry.reason for name, entry in old.entries.items()}
        merged = old.renewed(
            (name, entry if entry.where else replace(entry, reason=reasons.get(name, entry.reason)))
            for name, entry in self.entries.items()
        )
        more = (line for line in self.last_comments if line not in merged.last_comments)
        return replace(merged, last_comments=[*merged.last_comments, *more])

    def _recognises(self, file: Path) -> bool:
        """Much text reads as `name: reason`, so a list must have our heading or our cases."""
        try:
            entries, _, _ = (reader := _Reader(file)).read()
        except CouldNotRun:
            return False
        names = {*CASES, *map(_listed_name, self.entries)}
        has_our_cases = bool(entries) and entries.keys() <= names
        return has_our_cases or reader.heading == {"version", "edition"}


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._edition, self._pins_read = path, 1, 0
        self.heading: set[str] = set()
        self._entries: dict[str, Entry] = {}
        self._comments: list[str] = []
        self._pins: dict[tuple[int, str], tuple[str, str]] = {}
        self._program: ops.Program = []

    def read(self) -> tuple[dict[str, Entry], int, list[str]]:
        for number, raw in enumerate(read_text(self._path).split("\n"), 1):
            line, where = raw.strip(), f"{self._path}, line {number}"
            if line.startswith("#"):
                self._comments.append(line)
            elif self._entries and line.startswith("{"):
                self._add_op(line, where)
            elif self._entries and re.match(r"calls? +\d", line, re.I):
                self._add_pin(line, where)
            elif line:
                self._add_entry(line, where)
        return self._entries, self._edition, self._comments

    def _add_op(self, line: str, where: str) -> None:
        try:
            self._program.append(_decode(line.encode()))
        except (msgspec.DecodeError, RecursionError) as error:
            raise CouldNotRun(f"{where}: {error}. docs/protocol.md lists the ops.") from None

    def _add_pin(self, line: str, where: str) -> None:
        pin = _PIN.fullmatch(line)
        first, last = (int(pin[1]), int(pin[2] or pin[1])) if pin else (0, 0)
        if pin is None or not 0 < first <= last <= MOST_CALLS:
            raise CouldNotRun(f"{where}: cannot read {line[:80]!r}. Write `call 4: scale = 1.0`.")
        paths = [path.strip().lower() for path in pin[3].split(",")]
        self._pins_read += len(paths) * (last - first + 1)
        if self._pins_read > _MOST_PINS:
            raise CouldNotRun(f"{where}: over {_MOST_PINS:,} values are pinned. Check the path.")
        answer = pin[4].strip(), (pin[5] or "").strip()
        self._pins |= {(index, path): answer for index in range(first - 1, last) for path in paths}

    def _add_entry(self, line: str, where: str) -> None:
        entry = _ENTRY.fullmatch(line)
        if entry is None:
            raise CouldNotRun(f"{where}: cannot read {line[:80]!r}. Write `case-name: reason`.")
        name, reason = entry[1].lower()[:80], entry[2]
        self.heading |= {name} & {"version", "edition"}
        if name == "version":
            if reason not in ("1", str(VERSION)):
                raise CouldNotRun(f"{where}: only versions 1 and 2 are known. Upgrade amp-parity.")
        elif name == "edition":
            if not re.fullmatch(r"\d{1,9}", reason or ""):
                raise CouldNotRun(f"{where}: the edition is a number, such as {EDITION}.")
            self._edition = int(reason)
        elif name.startswith("search-"):
            raise CouldNotRun(
                f"{where}: a search cannot be listed. --write-known-failures pins what it finds."
            )
        elif not reason:
            raise CouldNotRun(f"{where}: {name} has no reason. Write `{name}: why it differs`.")
        elif name in self._entries and self._entries[name].pins:
            raise CouldNotRun(f"{where}: {name} is listed twice. Take one of them out.")
        else:
            self._pins, self._program = {}, []
            self._entries[name] = Entry(reason, self._pins, self._program, self._comments, where)
            self._comments = []


def _listed_name(name: str) -> str:
    """A file has one word in lower case for each case, and some words mean something else."""
    word = re.sub(r"[^\w-]+", "-", name.lower())
    is_reserved = word in ("", "version", "edition") or word.startswith("search-")
    return (f"case-{word}" if is_reserved else word)[:80]


def _case(name: str, entry: Entry) -> Case:
    if not name.startswith(FOUND):
        raise CouldNotRun(f"{entry.where}: only an entry named {FOUND}... has calls of its own.")
    try:
        return Case(name, entry.program)
    except ValueError as error:
        raise CouldNotRun(f"{entry.where}: {error}") from None


def _lines(name: str, entry: Entry) -> Iterator[str]:
    """One for each run of calls that have the same answer."""
    yield from entry.comments
    yield f"{name}: {entry.reason}"
    yield from (f"    {wire.encode(op).decode()}" for op in entry.program)
    runs: dict[tuple[int, int, str, str], list[str]] = {}
    by_path = enumerate(sorted((path, index, *pin) for (index, path), pin in entry.pins.items()))
    for _, group in groupby(by_path, lambda item: (item[1][0], item[1][1] - item[0], item[1][2])):
        (path, first, answer, remark), *rest = (pin for _, pin in group)
        runs.setdefault((first + 1, first + 1 + len(rest), answer, remark), []).append(path)
    for (first, last, answer, remark), paths in sorted(runs.items()):
        calls = f"call {first}" if first == last else f"calls {first}-{last}"
        yield f"    {calls}: {', '.join(paths)} = {answer}  # {remark}".removesuffix("  # ")
