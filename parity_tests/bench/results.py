"""Measured ratios, and how they are shown."""

import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles

import msgspec

from parity_tests.output.text import table


@dataclass(frozen=True)
class Samples:
    values: list[float]
    unit: str = "s"

    @property
    def median(self) -> float:
        return median(self.values)

    @property
    def spread(self) -> float:
        """The distance between the quartiles, as a share of the median."""
        if len(self.values) < 2:
            return 0
        low, _, high = quantiles(self.values, method="inclusive")
        return (high - low) / self.median

    def __str__(self) -> str:
        if self.unit != "s":
            return f"{self.median:.0f} {self.unit}"
        units = ((1.0, "s"), (1e-3, "ms"))
        factor, unit = next((u for u in units if self.median >= u[0]), (1e-6, "us"))
        return f"{self.median / factor:.3g} {unit} ±{50 * self.spread:.0f}%"


@dataclass(frozen=True)
class Ratio:
    what: str
    java: Samples  # or whatever else of ours is timed
    against: str
    other: Samples
    target: float | None = None
    paired: bool = True

    @property
    def ratio(self) -> float:
        """Of turns that came one after the other, where it can be: a shared machine drifts."""
        if self.paired:
            return median(a / b for a, b in zip(self.java.values, self.other.values, strict=True))
        return self.java.median / self.other.median

    @property
    def result(self) -> str:
        if self.target is None:
            return ""
        # Only "no slower" can be a matter of noise: both sides then run the same kernel.
        noise = (self.java.spread + self.other.spread) / 2 if self.target == 1 else 0
        if self.ratio <= self.target:
            return "met"
        return "within the spread" if self.ratio <= self.target * (1 + noise) else "missed"


@dataclass(frozen=True)
class Results:
    ratios: list[Ratio]
    device: str

    @property
    def verdict(self) -> str:
        results = [ratio.result for ratio in self.ratios if ratio.target]
        counts = ", ".join(
            f"{results.count(kind)} {kind}" for kind in ("met", "within the spread", "missed")
        )
        return f"MEASURED: of {len(results)} targets, {counts} ({self.device}; {_processor()})"

    def rows(self) -> list[list[str]]:
        return [["", "ours", "against", "", "ratio", "target", ""]] + [
            [
                r.what,
                str(r.java),
                r.against,
                str(r.other),
                f"{r.ratio:.2f}",
                str(r.target or ""),
                r.result,
            ]
            for r in self.ratios
        ]

    def text(self) -> str:
        return f"{table(self.rows())}\n\n{self.verdict}"

    def as_json(self) -> bytes:
        ratios = [
            msgspec.to_builtins(r) | {"ratio": r.ratio, "result": r.result} for r in self.ratios
        ]
        report = {"format": "amp-parity-bench", "version": 1, "verdict": self.verdict}
        return msgspec.json.format(msgspec.json.encode(report | {"ratios": ratios})) + b"\n"


def _processor() -> str:
    with suppress(OSError):
        if name := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.machine()
