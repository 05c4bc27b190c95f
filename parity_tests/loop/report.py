"""This is the verdict on a loop, and the faults behind it."""

import linecache
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import fill, indent

import msgspec

from parity_tests.errors import COULD_NOT_RUN, DIVERGENCE, PARITY
from parity_tests.output import junit
from parity_tests.output.report import BaseReport
from parity_tests.output.text import count, one_line, printable


class Fault(msgspec.Struct, frozen=True):
    law: str
    cause: str
    step: int
    tensor: str | None
    seen: str
    line: str | None
    fix: str

    def text(self, word: str = "Broken") -> str:
        blocks = [_filled(self.seen), self.quoted_line(), _filled(self.fix)]
        body = (indent(printable(block), "    ") for block in blocks if block)
        return "\n\n".join([f"{word}: {self.law} ({self.cause})", *body])

    def quoted_line(self) -> str:
        if not self.line:
            return ""
        file, _, number = self.line.rpartition(":")
        shown = self.line.removeprefix(f"{Path.cwd()}/")
        return f"{shown}\n    {linecache.getline(file, int(number)).strip()}".rstrip()


class Point(msgspec.Struct, frozen=True):
    """This is one step of the run as written."""

    step: int
    scale: float
    skipped: bool


@dataclass(repr=False)
class LoopReport(BaseReport):
    """`check_loop` returns this. It is true only if the loop keeps every law."""

    command, json_format, template = "loop", "amp-parity-loop", "loop.html"

    loop: str
    torch: str
    faults: list[Fault] = field(default_factory=list)
    allowed: list[Fault] = field(default_factory=list)
    not_shown: str | None = None  # why a law could not be tried
    notes: list[str] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)  # how far the laws were tried
    has_scaler: bool = False
    dtypes: list[str] = field(default_factory=list)
    history: list[Point] = field(default_factory=list)
    room: dict[str, float] = field(default_factory=dict)  # each module's largest 16-bit value
    seconds: float = 0.0

    def add(self, fault: Fault, allow: Collection[str]) -> None:
        """Keeps the first of each cause."""
        found = self.allowed if fault.cause in allow else self.faults
        if all(fault.cause != earlier.cause for earlier in found):
            found.append(fault)

    def is_allowed(self, fault: Fault) -> bool:
        return any(fault.cause == allowed.cause for allowed in self.allowed)

    def note(self, notes: Iterable[str]) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    @property
    def exit_status(self) -> int:
        if self.faults:
            return DIVERGENCE
        return COULD_NOT_RUN if self.not_shown else PARITY

    def headline(self) -> str:
        if self.faults:
            return (
                f"FAILED: {count(len(self.faults), 'fault')} in {self.loop}: {_listed(self.faults)}"
            )
        if self.not_shown:
            return f"COULD NOT RUN: {self.not_shown.splitlines()[0]}"
        if self.allowed:
            return f"PASSED: {self.loop} has no fault but what is allowed: {_listed(self.allowed)}"
        if not self.has_scaler:
            return f"PASSED: {self.loop} trains in bfloat16, which needs no scaler"
        return f"PASSED: in {self.loop}, the scale changes nothing and an overflow leaves no trace"

    def limits(self) -> list[str]:
        return self.tried

    def paragraphs(self) -> list[str]:
        paragraphs = [fault.text("Allowed") for fault in self.allowed]
        paragraphs += (fault.text() for fault in self.faults)
        if (why := self.not_shown) and (self.faults or why.splitlines() != [why]):
            # It is indented, so that no line of the user's can pass for a verdict.
            paragraphs.append(f"Not all was tried, since {indent(printable(why), '    ').lstrip()}")
        return [*paragraphs, *(f"Note: {one_line(note)}" for note in self.notes)]

    def fields(self) -> dict[str, object]:
        return {"limits" if name == "tried" else name: value for name, value in vars(self).items()}

    def as_junit(self) -> bytes:
        cases = [junit.Case("loop", each.cause, "failure", each.text()) for each in self.faults]
        cases += (
            junit.Case("loop", each.cause, "skipped", each.text("Allowed"), skip="allowed")
            for each in self.allowed
        )
        if self:
            cases.append(junit.Case("loop", self.loop, seconds=self.seconds))
        return junit.write(self, cases, self.seconds)

    def charts(self) -> dict[str, str]:
        from parity_tests.loop.charts import draw  # matplotlib takes a second to import

        return draw(self)


def _listed(faults: list[Fault]) -> str:
    return ", ".join(f"{fault.cause} at step {fault.step}" for fault in faults)


def _filled(text: str) -> str:
    """A path stays in one piece, so that it can be clicked."""
    whole = {"break_long_words": False, "break_on_hyphens": False}
    return "\n".join(fill(line, 96, **whole) for line in text.splitlines())  # type: ignore[arg-type]
