"""What a training comparison found."""

import math
from dataclasses import asdict

import msgspec

from parity_tests.errors import COULD_NOT_RUN, DIVERGENCE, PARITY
from parity_tests.protocol import wire
from parity_tests.reports.text import count, table
from parity_tests.runs.sides import ORACLE, Plan

_MOST_POINTS = 1000


class Point(msgspec.Struct, frozen=True):
    step: int
    losses: list[float]
    scale: float
    pointers: int | None


class Divergence(msgspec.Struct, frozen=True):
    step: int
    what: str  # a tensor's name, or loss, skip or scale
    size: str

    def __str__(self) -> str:
        return f"after step {self.step}, first in {self.what}: {self.size}"


class SideRecord(msgspec.Struct):
    history: list[Point] = []
    seconds: float = 0
    peak_memory: int = 0
    divergence: Divergence | None = None
    drift: float | None = None  # the largest difference in the final weights


class Record:
    def __init__(
        self, plan: Plan, torch: str, phases: list[str], first_step: int, sides: list[str]
    ) -> None:
        self.plan, self.torch, self.phases, self.first_step = plan, torch, phases, first_step
        self.sides = {name: SideRecord() for name in sides}
        self.skipped_steps: list[int] = []
        self.backoffs = self.growths = self.lone_overflows = self.tensors = 0
        self.warning = ""
        self._stride = 1
        self._idle = set(phases)  # those that have not yet stepped on a finite loss
        self._not_finite = 0

    @property
    def steps(self) -> int:
        return self.plan.settings.last_step - self.first_step

    def note(self, points: dict[str, Point]) -> None:
        """Thins the history as it grows, so that memory stays flat."""
        step = points[ORACLE].step
        if step % self._stride == 0 or step == self.plan.settings.last_step:
            for name, point in points.items():
                self.sides[name].history.append(point)
        if len(self.sides[ORACLE].history) > _MOST_POINTS and step < self.plan.settings.last_step:
            self._stride *= 2
            for side in self.sides.values():
                side.history = [point for point in side.history if point.step % self._stride == 0]

    def note_progress(self, losses: list[float], skipped: list[bool]) -> None:
        """Weights that never move, or are NaN, are equal whatever a port does."""
        self._not_finite += not all(map(math.isfinite, losses))
        for phase, loss, was_skipped in zip(self.phases, losses, skipped, strict=True):
            if math.isfinite(loss) and not was_skipped:
                self._idle.discard(phase)

    def is_judged(self, side: str) -> bool:
        return self.plan.on_wheel or side in (ORACLE, "reference")

    @property
    def exit_status(self) -> int:
        diverged = (side.divergence for name, side in self.sides.items() if self.is_judged(name))
        return DIVERGENCE if any(diverged) else COULD_NOT_RUN if self._idle else PARITY

    @property
    def title(self) -> str:
        settings = self.plan.settings
        ranks = f", {self.plan.ranks} ranks" if self.plan.ranks > 1 else ""
        return f"{settings.workload}, {settings.size}, {settings.precision}{ranks}"

    @property
    def verdict(self) -> str:
        run = f"{self.title}; {count(self.steps, 'step')}, {len(self.skipped_steps)} with a skip"
        if self._not_finite:
            run += f", {self._not_finite} with a loss that is not finite"
        for name, side in self.sides.items():
            if side.divergence and self.is_judged(name):
                return (
                    f"NO PARITY: {name} differs from torch {self.torch} {side.divergence} ({run})"
                )
        if self._idle:
            return (
                f"COULD NOT RUN: no step was taken on a finite {min(self._idle)}, so the run shows "
                f"nothing. Use finite weights, a lower --init-scale or more --steps ({run})"
            )
        if not self.plan.on_wheel:
            return (
                f"MEASURED: on Maven's natives, Java's final weights are within "
                f"{self.sides['java'].drift:.3g} of torch {self.torch}'s ({run})"
            )
        others = " and ".join(name for name in self.sides if name != ORACLE)
        return (
            f"PARITY: {others} with torch {self.torch}, in all {self.tensors} tensors "
            f"after every step ({run})"
        )

    def rows(self) -> list[list[str]]:
        head = ["", "last loss", "scale", "ms a step", "peak MiB", "against torch"]
        return [head] + [
            [
                name,
                " ".join(f"{loss:.6g}" for loss in side.history[-1].losses),
                f"{side.history[-1].scale:g}",
                f"{1000 * side.seconds / self.steps:.2f}",
                str(side.peak_memory >> 20),
                f"differs {side.divergence}"
                if side.divergence
                else ""
                if name == ORACLE
                else "identical",
            ]
            for name, side in self.sides.items()
        ]

    def text(self) -> str:
        return f"{table(self.rows())}\n\n{self.verdict}"

    def as_json(self) -> bytes:
        """inf and NaN go as strings, as in the protocol."""
        report = {
            "format": "amp-parity-training", "version": 1, "verdict": self.verdict,
            "exit_status": self.exit_status, "torch": self.torch,
            "natives": "wheel" if self.plan.on_wheel else "maven", "ranks": self.plan.ranks,
            "settings": asdict(self.plan.settings), "phases": self.phases, "steps": self.steps,
            "skipped_steps": self.skipped_steps, "backoffs": self.backoffs, "growths": self.growths,
            "steps_where_only_some_ranks_overflowed": self.lone_overflows, "sides": self.sides,
        }  # fmt: skip
        return wire.encode(report) + b"\n"
