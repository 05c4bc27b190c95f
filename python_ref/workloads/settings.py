"""The settings of a run. This imports no torch, so that the runner can use it too.

The flags of `amp-parity train` take their defaults from here, and Java is given every value.
"""

import math
from dataclasses import dataclass
from typing import Literal, get_args

Workload = Literal["mlp", "transformer", "gan", "optimizers"]
Precision = Literal["fp32", "bf16", "fp16"]
Size = Literal["small", "full"]
WORKLOADS, PRECISIONS = get_args(Workload), get_args(Precision)


@dataclass(frozen=True)
class Settings:
    workload: str  # one of ours, or a user's MODULE:FUNCTION
    precision: Precision = "fp16"
    device: str = "cpu"
    steps: int | None = None  # the step to end at
    size: Size = "small"
    seed: int = 0
    accumulate: int = 1
    clip: float | None = None
    dropout: float | None = None
    fused: bool = False
    init_scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 7  # torch's 2000 gives no overflow and no growth in a short run
    resume: str | None = None
    weights: str | None = None
    threads: int = 1
    timeout: int = 60  # seconds to wait for other ranks

    @property
    def is_users_model(self) -> bool:
        return ":" in self.workload

    @property
    def is_full(self) -> bool:
        return self.size == "full"

    @property
    def last_step(self) -> int:
        full_runs = {"gan": 9 * 5, "optimizers": 12 * 32} if self.is_full else {}
        return self.steps or full_runs.get(self.workload, 200)

    @property
    def labels(self) -> dict[str, str]:
        """Returns what a checkpoint must share with the run that resumes it."""
        words = ("workload", "size", "seed", "precision", "accumulate")
        numbers = {"clip": _label_of(self.clip), "dropout": _label_of(self.dropout)}
        return {name: str(getattr(self, name)) for name in words} | numbers

    def dropout_or(self, default: float) -> float:
        return default if self.dropout is None else self.dropout


def _label_of(number: float | None) -> str:
    """Settings.java writes the same text."""
    return "not set" if number in (None, math.inf) else f"{number:.6e}"
