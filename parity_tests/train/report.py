"""This is the report of `amp-parity train`."""

from dataclasses import asdict
from typing import Any

from parity_tests.traces.comparison import Comparison, Side
from parity_tests.train.sides import Sides
from python_ref.workloads.settings import Settings


class TrainingReport(Comparison):
    command, json_format = "train", "amp-parity-training"

    def __init__(self, settings: Settings, sides: Sides, torch: str, phases: list[str]) -> None:
        super().__init__(list(sides.jobs), phases)
        self.settings, self.torch, self.held_to = settings, torch, f"torch {torch}"
        self._ranks, self._natives = sides.ranks, "wheel" if sides.on_wheel else "maven"
        self.skipped_steps: list[int] = []
        self.backoffs = self.growths = self.partial_overflows = 0
        self.stopped_in: int | None = None  # the step that a side could not end, after a divergence

    def limits(self) -> list[str]:
        settings = self.settings
        size = "" if settings.is_users_model else f", {settings.size}"
        ranks = f", {self._ranks} ranks" if self._ranks > 1 else ""
        limits = [f"{settings.workload}{size}, {settings.precision}{ranks}", *super().limits()]
        if self.stopped_in is not None:
            limits.append(f"a side stopped in step {self.stopped_in}")
        if (drift := self.sides["java"].drift) is not None:
            limits.append(f"on Maven's natives, Java's final weights are within {drift:.3g}")
        return limits

    def columns(self, name: str, side: Side) -> dict[str, str]:
        outcome = f"differs {side.divergence}" if side.divergence else "identical"
        return super().columns(name, side) | {
            "ms a step": f"{1000 * side.seconds / self.steps:.2f}",
            "peak MiB": str(side.peak_memory >> 20 or ""),
            "against torch": "" if name == "torch" else outcome,
        }

    def fields(self) -> dict[str, Any]:
        return {
            "torch": self.torch,
            "natives": self._natives,
            "ranks": self._ranks,
            "settings": asdict(self.settings),
            "phases": self.phases,
            "steps": self.steps,
            "skipped_steps": self.skipped_steps,
            "backoffs": self.backoffs,
            "growths": self.growths,
            "steps_where_only_some_ranks_overflowed": self.partial_overflows,
            "sides": self.sides,
        }
