"""What a training comparison found."""

from dataclasses import asdict

from parity_tests.errors import COULD_NOT_RUN, DIVERGENCE, PARITY
from parity_tests.protocol import wire
from parity_tests.reports.text import one_line, table
from parity_tests.runs.course import Course
from parity_tests.runs.sides import ORACLE, Plan


class Record(Course):
    def __init__(
        self, plan: Plan, torch: str, phases: list[str], first_step: int, sides: list[str]
    ) -> None:
        super().__init__(sides, phases)
        self.plan, self.torch, self.first_step = plan, torch, first_step
        self.skipped_steps: list[int] = []
        self.backoffs = self.growths = self.lone_overflows = 0

    def is_judged(self, side: str) -> bool:
        return self.plan.on_wheel or side in (ORACLE, "reference")

    @property
    def exit_status(self) -> int:
        diverged = (side.divergence for name, side in self.sides.items() if self.is_judged(name))
        return DIVERGENCE if any(diverged) else COULD_NOT_RUN if self.shows_nothing else PARITY

    @property
    def title(self) -> str:
        settings = self.plan.settings
        ranks = f", {self.plan.ranks} ranks" if self.plan.ranks > 1 else ""
        size = "" if settings.is_own else f", {settings.size}"
        return f"{settings.workload}{size}, {settings.precision}{ranks}"

    @property
    def verdict(self) -> str:
        run = f"{self.title}; {self.counts}"
        for name, side in self.sides.items():
            if side.divergence and self.is_judged(name):
                return (
                    f"NO PARITY: {name} differs from torch {self.torch} {side.divergence} ({run})"
                )
        if self.shows_nothing:
            return (
                "COULD NOT RUN: no step was taken on a finite loss, so the run shows "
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
        return "\n\n".join([table(self.rows()), *map(one_line, [*self.causes, self.verdict])])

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
