"""This holds the measured ratios, and shows them."""

import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from parity_tests.errors import PARITY
from parity_tests.output.report import BaseReport
from parity_tests.output.text import count, table

_FEWEST_TURNS = 5


@dataclass(frozen=True)
class Samples:
    values: list[float]
    unit: str = "s"

    def __str__(self) -> str:
        middle = median(self.values)
        if self.unit != "s":
            return f"{middle:.0f} {self.unit}"
        factor, unit = (1, "s") if middle >= 1 else (1e3, "ms") if middle >= 1e-3 else (1e6, "us")
        low, _, high = quantiles(self.values, method="inclusive") if self.values[1:] else (0, 0, 0)
        return f"{middle * factor:.3g} {unit} ±{(high - low) / 2 / middle:.0%}"


def in_turn(*timers: Callable[[], float], turns: int = 11, seconds: float = 25) -> list[Samples]:
    """Calls the timers one after the other, for so many turns or until the seconds are spent."""
    rows: list[list[float]] = []
    deadline = time.monotonic() + seconds
    while len(rows) < turns and (len(rows) < _FEWEST_TURNS or time.monotonic() < deadline):
        rows.append([timer() for timer in timers])
    return [Samples(list(column)) for column in zip(*rows, strict=True)]


@dataclass(frozen=True)
class Ratio:
    what: str
    java: Samples  # or whatever else of ours is timed
    against: str
    other: Samples
    paired: bool = True  # whether the two took turns

    @property
    def ratio(self) -> float:
        if self.paired:
            return median(a / b for a, b in zip(self.java.values, self.other.values, strict=True))
        return median(self.java.values) / median(self.other.values)


class BenchReport(BaseReport):
    command, json_format, template = "bench", "amp-parity-bench", "bench.html"
    exit_status = PARITY

    def __init__(self, ratios: list[Ratio], device: str) -> None:
        self._ratios, self._device = ratios, device

    def headline(self) -> str:
        return f"MEASURED: {count(len(self._ratios), 'ratio')}"

    def limits(self) -> list[str]:
        with suppress(OSError):
            if processor := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
                return [self._device, processor[1]]
        return [self._device, platform.machine()]

    def rows(self) -> list[list[str]]:
        return [["", "ours", "against", "", "ratio"]] + [
            [r.what, str(r.java), r.against, str(r.other), f"{r.ratio:.2f}"] for r in self._ratios
        ]

    def paragraphs(self) -> list[str]:
        return [table(self.rows())]

    def fields(self) -> dict[str, Any]:
        return {"ratios": [asdict(r) | {"ratio": r.ratio} for r in self._ratios]}
