"""This compares runs step by step, and gives the verdict."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from parity_tests.errors import COULD_NOT_RUN, DIVERGENCE, PARITY
from parity_tests.output.report import BaseReport
from parity_tests.output.text import count, one_line, table
from parity_tests.traces.divergence import Divergence, Measure, RunState, first_divergence
from parity_tests.traces.health import Health
from parity_tests.traces.history import Point, extend
from parity_tests.traces.operators import OF_THE_PASSES, explain
from parity_tests.traces.trace import Line

INCOMPLETE = "INCOMPLETE: all that both traces have is identical, but"
_MOST_REMARKS = 8


class Side(msgspec.Struct):
    """This is what is known of one run. Only `train` measures the time, memory and drift."""

    history: list[Point] = []
    seconds: float = 0
    peak_memory: int = 0
    divergence: Divergence | None = None
    drift: float | None = None  # the largest difference in the final weights


class Tally:
    """Counts the steps to which each remark applies, and keeps the first of them."""

    def __init__(self) -> None:
        self._steps: Counter[str] = Counter()
        self._first: dict[str, int] = {}

    def add(self, step: int, remark: str, steps: int = 1) -> None:
        if remark not in self._steps and len(self._steps) >= _MOST_REMARKS:
            remark = "more is lacking in"
        self._steps[remark] += steps
        self._first.setdefault(remark, step)

    def remarks(self) -> list[str]:
        return [
            f"{remark} {count(steps, 'step')}, from step {self._first[remark]}"
            for remark, steps in self._steps.items()
        ]


class Comparison(BaseReport):
    """Holds runs to the first of them. `compare` reads them from files, and `train` runs them."""

    template = "training.html"

    def __init__(self, names: list[str], phases: list[str]) -> None:
        self.sides, self.phases = {name: Side() for name in names}, phases
        self.held_to, self.warning, self.steps = names[0], "", 0
        # What one run lacks or all lack is no pass. What is harmless is only named.
        self._one_sided, self._lacking, self._harmless = Tally(), Tally(), Tally()
        self._health = Health()  # of the first run: it only counts if the others are identical
        self._skips = self._tensors = self._sampled_steps = 0
        self._ends_with_tensors = False

    def compare(
        self, first: RunState, other: RunState, measure: Measure = None
    ) -> Divergence | None:
        """Compares the latest lines of two runs, and returns a side's first divergence once."""
        if not (first.is_at_start or other.is_at_start):
            for run, rest in ((first, other), (other, first)):
                for what in _only_in(run.now, rest.now):
                    self._one_sided.add(run.now.step, f"only {run.name} has {what[:80]} in")
        side = self.sides[other.name]
        if side.divergence:
            return None
        side.divergence = first_divergence(first, other, measure)
        if side.divergence and side.divergence.part in OF_THE_PASSES:
            explain(side.divergence, first, other)
        return side.divergence

    def count_step(self, runs: list[RunState]) -> None:
        """Takes the runs that have a line for this step, after they have been compared."""
        line, stepped = runs[0].now, [run for run in runs if not run.is_at_start]
        if len(stepped) < len(self.sides):
            self._health.note_weights(line)
            for run in stepped if len(runs) == len(self.sides) else runs:
                self._one_sided.add(line.step, f"only {run.name} has")
            return
        self._note_what_all_lack([run.now for run in runs])
        self._health.note_step(line)
        self._skips += any(line.skipped)
        if self._ends_with_tensors:
            parts = line.inputs, line.tensors, line.gradients, line.parameters, line.buffers
            self._tensors = max(self._tensors, sum(len(part or ()) for part in parts))
            self._sampled_steps += 1
        for run in runs:
            history = self.sides[run.name].history
            extend(history, self.steps, run.now, run.pointers)
            unnamed = range(len(self.phases), len(history[-1].losses))
            self.phases += (f"loss {index + 1}" for index in unnamed)
        self.steps += 1

    def _note_what_all_lack(self, lines: list[Line]) -> None:
        step = lines[0].step
        if any(line.losses is None for line in lines):
            self._lacking.add(step, "the field `losses` is missing in")
        elif not any(line.losses for line in lines):
            self._harmless.add(step, "no loss was recorded in")
        self._ends_with_tensors = all(line.parameters for line in lines)
        if self._ends_with_tensors and not any(line.gradients for line in lines):
            self._harmless.add(step, "no gradients were compared in")

    @property
    def divergence(self) -> Divergence | None:
        return next((side.divergence for side in self.sides.values() if side.divergence), None)

    @property
    def exit_status(self) -> int:
        if self.divergence:
            return DIVERGENCE
        return COULD_NOT_RUN if self.objection() else PARITY

    def objection(self) -> str | None:
        """Returns the headline for runs that do not differ, if that is not enough for a pass."""
        if self._one_sided.remarks():
            return f"{INCOMPLETE} one has more"
        if self._lacking.remarks():
            return f"{INCOMPLETE} a part of the run is missing"
        if not self._ends_with_tensors:
            return f"{INCOMPLETE} the last step has no weights. Close the Recorder right after it"
        complaint = self._health.complaint()
        return complaint and f"COULD NOT RUN: {complaint}"

    def headline(self) -> str:
        for name, side in self.sides.items():
            if side.divergence:
                return f"NO PARITY: {name} differs from {self.held_to} {side.divergence}"
        others, sampled = " and ".join(list(self.sides)[1:]), self._sampled_steps
        when = "every step" if sampled == self.steps else count(sampled, "step")
        return self.objection() or (
            f"PARITY: {others} with {self.held_to}, in all {self._tensors} tensors after {when}"
        )

    def limits(self) -> list[str]:
        not_finite = self._health.bad_losses
        odd = f", {not_finite} with a loss that is not finite" if not_finite else ""
        steps = f"{count(self.steps, 'step')}, {self._skips} with a skip{odd}"
        tallies = self._one_sided, self._lacking, self._harmless
        return [steps, *(remark for tally in tallies for remark in tally.remarks())]

    def causes(self) -> list[str]:
        found = (side.divergence for side in self.sides.values())
        texts = (text for d in found if d for text in (f"Likely cause: {d.cause}", d.detail))
        return list(dict.fromkeys(one_line(text) for text in texts if text))

    def columns(self, name: str, side: Side) -> dict[str, str]:
        last = side.history[-1]
        losses = " ".join(f"{loss:.6g}" for loss in last.losses)
        return {"": one_line(name), "last loss": losses, "scale": f"{last.scale:g}"}

    def rows(self) -> list[list[str]]:
        rows = [self.columns(name, side) for name, side in self.sides.items() if side.history]
        return [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []

    def paragraphs(self) -> list[str]:
        return [table(self.rows()), *self.causes()]

    def charts(self) -> dict[str, str]:
        from parity_tests.traces.charts import draw  # matplotlib takes a second to import

        histories = {name: side.history for name, side in self.sides.items()}
        steps = (side.divergence.step for side in self.sides.values() if side.divergence)
        return draw(histories, self.phases, min(steps, default=None)) if self.steps else {}


def _only_in(line: Line, other: Line) -> Iterator[str]:
    for part in ("parameters", "gradients", "buffers"):
        if getattr(line, part) and getattr(other, part) is None:
            yield f"the {part}"
    if line.losses and not other.losses:
        yield "the losses"
    yield from (f"input {name}" for name in line.inputs if name not in other.inputs)
    yield from (name for name in line.tensors if name not in other.tensors)
