"""How the sides of a run went, and the verdict, in memory that does not grow with its length."""

from collections.abc import Mapping

import msgspec

from parity_tests.errors import COULD_NOT_RUN, DIVERGENCE, PARITY
from parity_tests.output.pages import page
from parity_tests.output.text import count, one_line
from parity_tests.traces.divergence import Divergence, Run, first_divergence
from parity_tests.traces.health import Health

_MOST_POINTS, _MOST_LOSSES = 1000, 8


class Point(msgspec.Struct):
    step: int
    losses: list[float]
    scale: float
    pointers: int | None = None
    has_skip: bool = False  # here, or at a step before it that has no point


class SideRecord(msgspec.Struct):
    history: list[Point] = []
    seconds: float = 0
    peak_memory: int = 0
    divergence: Divergence | None = None
    drift: float | None = None  # the largest difference in the final weights


class Course:
    """The first side is the one that the others are held to."""

    def __init__(self, sides: list[str], phases: list[str]) -> None:
        self.sides, self.phases = {name: SideRecord() for name in sides}, phases
        self.steps = self.skips = self.tensors = self.steps_with_tensors = 0
        self.held_to, self.warning = sides[0], ""
        self.health = Health()  # of the first side: it only counts if the others are identical
        self._stride, self._not_finite = 1, 0

    def compare(self, first: Run, other: Run) -> Divergence | None:
        """Returns the side's first divergence, when it comes."""
        side = self.sides[other.name]
        if side.divergence is None:
            side.divergence = first_divergence(first, other)
            return side.divergence
        return None

    def note(self, runs: list[Run], pointers: Mapping[str, int | None] = {}) -> None:
        step = runs[0].now
        self.health.note_step(step)
        self._not_finite += not step.is_finite
        self.skips += any(step.skipped)
        if all(run.now.parameters for run in runs):
            parts = step.inputs, step.tensors, step.gradients, step.parameters, step.buffers
            self.tensors = max(self.tensors, sum(len(part or ()) for part in parts))
            self.steps_with_tensors += 1
        for run in runs:
            now = run.now
            losses = (now.losses or [])[:_MOST_LOSSES]
            self.phases += (f"loss {n + 1}" for n in range(len(self.phases), len(losses)))
            point = Point(now.step, losses, now.scale, pointers.get(run.name), any(now.skipped))
            history = self.sides[run.name].history
            if self.steps % self._stride:  # the latest stands for its stride
                point.has_skip |= history.pop().has_skip
            history.append(point)
        self.steps += 1
        if self.steps == self._stride * _MOST_POINTS:
            self._thin()

    @property
    def divergence(self) -> Divergence | None:
        return next((side.divergence for side in self.sides.values() if side.divergence), None)

    @property
    def objection(self) -> str | None:
        """The verdict on sides that do not differ, if that is not enough for a pass."""
        complaint = self.health.complaint
        return complaint and f"COULD NOT RUN: {complaint}"

    @property
    def exit_status(self) -> int:
        return DIVERGENCE if self.divergence else COULD_NOT_RUN if self.objection else PARITY

    @property
    def verdict(self) -> str:
        return one_line(f"{self._finding()} ({'; '.join(self.remarks)})")

    @property
    def remarks(self) -> list[str]:
        odd = f", {self._not_finite} with a loss that is not finite" if self._not_finite else ""
        return [f"{count(self.steps, 'step')}, {self.skips} with a skip{odd}"]

    @property
    def causes(self) -> list[str]:
        found = (side.divergence for side in self.sides.values())
        return list(dict.fromkeys(f"Likely cause: {d.cause}" for d in found if d))

    def as_page(self, command: str, remark: str = "") -> bytes:
        from parity_tests.traces.charts import of_training  # matplotlib takes a second to import

        values = {"record": self, "charts": of_training(self), "remark": remark}
        return page(command, "training.html", self.verdict, **values)

    def _finding(self) -> str:
        for name, side in self.sides.items():
            if side.divergence:
                return f"NO PARITY: {name} differs from {self.held_to} {side.divergence}"
        others, sampled = " and ".join(list(self.sides)[1:]), self.steps_with_tensors
        when = "every step" if sampled == self.steps else count(sampled, "step")
        return self.objection or (
            f"PARITY: {others} with {self.held_to}, in all {self.tensors} tensors after {when}"
        )

    def _thin(self) -> None:
        self._stride *= 2
        for side in self.sides.values():
            for dropped, kept in zip(side.history[::2], side.history[1::2], strict=True):
                kept.has_skip |= dropped.has_skip
            side.history = side.history[1::2]
