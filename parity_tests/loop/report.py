"""The verdict on a loop, and the faults behind it."""

import linecache
from textwrap import fill, indent

import msgspec

from parity_tests.errors import COULD_NOT_RUN, DIVERGENCE, PARITY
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


class LoopReport(msgspec.Struct):
    """What `check_loop` returns. It is true only if the loop keeps every law.

    `require_parity`, `exit_status`, `verdict`, `text` and `as_json` are public, as in `Report`.
    """

    loop: str
    torch: str
    faults: list[Fault] = []
    not_shown: str | None = None  # why a law could not be tried
    notes: list[str] = []
    limits: list[str] = []  # how far the laws were tried

    def __bool__(self) -> bool:
        return self.exit_status == PARITY

    def __repr__(self) -> str:
        return f"<{self.verdict}>"

    def require_parity(self) -> None:
        """Raises AssertionError, with the whole report, unless the loop passed."""
        __tracebackhide__ = True
        if not self:
            raise AssertionError(f"\n{self.text()}")

    @property
    def exit_status(self) -> int:
        """0 if the loop keeps the laws, 1 if it breaks one, 2 if one could not be tried."""
        if self.faults:
            return DIVERGENCE
        return COULD_NOT_RUN if self.not_shown else PARITY

    @property
    def verdict(self) -> str:
        """One line, which also names all that was not tried."""
        if self.faults:
            causes = ", ".join(f"{fault.cause} at step {fault.step}" for fault in self.faults)
            core = f"FAILED: {count(len(self.faults), 'fault')} in {self.loop}: {causes}"
        elif self.not_shown:
            core = f"COULD NOT RUN: {self.not_shown.splitlines()[0]}"
        else:
            core = (
                f"PASSED: in {self.loop}, the scale changes nothing and an overflow leaves no trace"
            )
        return one_line(f"{core} ({'; '.join(self.limits)})" if self.limits else core)

    def text(self) -> str:
        """Each fault in full, what could not be tried, the notes, and the verdict."""
        why = self.not_shown or ""
        parts = [
            *(fault.text() for fault in self.faults),
            "" if one_line(why) in self.verdict else f"Not all was tried, since {_block(why)}",
            *(f"Note: {one_line(note)}" for note in self.notes),
            self.verdict,
        ]
        return "\n\n".join(filter(None, parts))

    def as_json(self) -> bytes:
        """What `--json` writes."""
        report = {
            "format": "amp-parity-loop",
            "version": 1,
            "verdict": self.verdict,
            "exit_status": self.exit_status,
            **msgspec.to_builtins(self),
        }
        return msgspec.json.format(msgspec.json.encode(report)) + b"\n"


def _block(text: str) -> str:
    """Indented after its first line, so that no line of the user's can pass for a verdict."""
    return indent(printable(text), "    ").lstrip()


def _quoted(line: str) -> str:
    file, _, number = line.rpartition(":")
    return f"{line}\n    {linecache.getline(file, int(number)).strip()}".rstrip()
