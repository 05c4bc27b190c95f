"""This is the verdict on a loop, and the faults behind it."""

import linecache
from dataclasses import dataclass, field
from textwrap import fill, indent

import msgspec

from parity_tests.errors import COULD_NOT_RUN, DIVERGENCE, PARITY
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

    def text(self) -> str:
        blocks = [fill(self.seen, 96), _quoted(self.line) if self.line else "", fill(self.fix, 96)]
        body = (indent(printable(block), "    ") for block in blocks if block)
        return "\n\n".join([f"Broken: {self.law} ({self.cause})", *body])


@dataclass(repr=False)
class LoopReport(BaseReport):
    """`check_loop` returns this. It is true only if the loop keeps every law."""

    command, json_format = "loop", "amp-parity-loop"

    loop: str
    torch: str
    faults: list[Fault] = field(default_factory=list)
    not_shown: str | None = None  # why a law could not be tried
    notes: list[str] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)  # how far the laws were tried

    @property
    def exit_status(self) -> int:
        if self.faults:
            return DIVERGENCE
        return COULD_NOT_RUN if self.not_shown else PARITY

    def headline(self) -> str:
        if self.faults:
            causes = ", ".join(f"{fault.cause} at step {fault.step}" for fault in self.faults)
            return f"FAILED: {count(len(self.faults), 'fault')} in {self.loop}: {causes}"
        if self.not_shown:
            return f"COULD NOT RUN: {self.not_shown.splitlines()[0]}"
        return f"PASSED: in {self.loop}, the scale changes nothing and an overflow leaves no trace"

    def limits(self) -> list[str]:
        return self.tried

    def paragraphs(self) -> list[str]:
        paragraphs = [fault.text() for fault in self.faults]
        if (why := self.not_shown) and (self.faults or why.splitlines() != [why]):
            # It is indented, so that no line of the user's can pass for a verdict.
            paragraphs.append(f"Not all was tried, since {indent(printable(why), '    ').lstrip()}")
        return [*paragraphs, *(f"Note: {one_line(note)}" for note in self.notes)]

    def fields(self) -> dict[str, object]:
        return {"limits" if name == "tried" else name: value for name, value in vars(self).items()}


def _quoted(line: str) -> str:
    file, _, number = line.rpartition(":")
    return f"{line}\n    {linecache.getline(file, int(number)).strip()}".rstrip()
