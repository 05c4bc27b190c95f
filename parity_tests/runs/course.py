"""How the sides of a run went, in memory that does not grow with its length."""

import math
from collections.abc import Mapping

import msgspec

from parity_tests.reports.pages import page
from parity_tests.reports.text import count
from parity_tests.runs.divergence import Divergence, Run, first_divergence

_MOST_POINTS = 1000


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
        self.warning = ""
        self._stride, self._not_finite = 1, 0
        self._has_stepped: list[bool] = []  # each optimizer, on a finite loss

    def compare(self, first: Run, other: Run) -> Divergence | None:
        """Returns the side's first divergence, when it comes."""
        side = self.sides[other.name]
        if side.divergence is None:
            side.divergence = first_divergence(first, other)
            return side.divergence
        return None

    def note(self, runs: list[Run], pointers: Mapping[str, int | None] = {}) -> None:
        step = runs[0].now
        is_finite = all(map(math.isfinite, step.losses or [])) and step.has_finite_weights
        self._not_finite += not all(map(math.isfinite, step.losses or []))
        skipped = step.skipped or [False]
        self._has_stepped += [False] * (len(skipped) - len(self._has_stepped))
        for index, was_skipped in enumerate(skipped):
            self._has_stepped[index] |= is_finite and not was_skipped
        self.skips += any(skipped)
        if all(run.now.parameters for run in runs):
            parts = step.inputs, step.tensors, step.gradients, step.parameters, step.buffers
            self.tensors = max(self.tensors, sum(len(part or ()) for part in parts))
            self.steps_with_tensors += 1
        for run in runs:
            now = run.now
            point = Point(
                now.step, now.losses or [], now.scale, pointers.get(run.name), any(now.skipped)
            )
            history = self.sides[run.name].history
            if self.steps % self._stride:  # the latest stands for its stride
                point.has_skip |= history.pop().has_skip
            history.append(point)
        self.steps += 1
        if self.steps == self._stride * _MOST_POINTS:
            self._thin()

    @property
    def shows_nothing(self) -> bool:
        """Weights that never move, or are NaN, are equal whatever a port does."""
        return not self._has_stepped or not all(self._has_stepped)

    @property
    def counts(self) -> str:
        odd = f", {self._not_finite} with a loss that is not finite" * bool(self._not_finite)
        return f"{count(self.steps, 'step')}, {self.skips} with a skip{odd}"

    @property
    def causes(self) -> list[str]:
        found = (side.divergence for side in self.sides.values())
        return list(dict.fromkeys(f"Likely cause: {d.cause}" for d in found if d))

    @property
    def verdict(self) -> str:
        raise NotImplementedError

    def as_page(self, command: str, remark: str = "") -> bytes:
        from parity_tests.runs.charts import of_training  # matplotlib takes a second to import

        values = {"record": self, "charts": of_training(self), "remark": remark}
        return page(command, "training.html", self.verdict, **values)

    def _thin(self) -> None:
        self._stride *= 2
        for side in self.sides.values():
            for dropped, kept in zip(side.history[::2], side.history[1::2], strict=True):
                kept.has_skip |= dropped.has_skip
            side.history = side.history[1::2]
