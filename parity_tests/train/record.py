"""What a training comparison found."""

from dataclasses import asdict

from parity_tests.output.text import one_line, table
from parity_tests.protocol import wire
from parity_tests.traces.course import Course
from parity_tests.train.sides import ORACLE, Plan


class Record(Course):
    def __init__(
        self, plan: Plan, torch: str, phases: list[str], first_step: int, sides: list[str]
    ) -> None:
        super().__init__(sides, phases)
        self.plan, self.torch, self.first_step = plan, torch, first_step
        self.skipped_steps: list[int] = []
        self.backoffs = self.growths = self.lone_overflows = 0
        self.held_to = f"torch {torch}"
        self.stopped_in: int | None = None  # the step that a side could not end, after a divergence

    @property
    def title(self) -> str:
        settings = self.plan.settings
        ranks = f", {self.plan.ranks} ranks" if self.plan.ranks > 1 else ""
        size = "" if settings.is_own else f", {settings.size}"
        return f"{settings.workload}{size}, {settings.precision}{ranks}"

    @property
    def remarks(self) -> list[str]:
        remarks = [self.title, *super().remarks]
        if self.stopped_in is not None:
            remarks.append(f"a side stopped in step {self.stopped_in}")
        if (drift := self.sides["java"].drift) is not None:
            remarks.append(f"on Maven's natives, Java's final weights are within {drift:.3g}")
        return remarks

    def rows(self) -> list[list[str]]:
        head = ["", "last loss", "scale", "ms a step", "peak MiB", "against torch"]
        return [head] + [
            [
                name,
                " ".join(f"{loss:.6g}" for loss in side.history[-1].losses),
                f"{side.history[-1].scale:g}",
                f"{1000 * side.seconds / self.steps:.2f}",
                str(side.peak_memory >> 20 or ""),
                f"differs {side.divergence}"
                if side.divergence
                else ""
                if name == ORACLE
                else "identical",
            ]
            for name, side in self.sides.items()
            if side.history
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
