"""Adapts programs to the settings that a profile is defined for, and to a port's calls."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from parity_tests.protocol import ops
from parity_tests.protocol.features import Feature, Lack
from parity_tests.protocol.world import is_accepted, repaired
from python_ref.state.floats import FLOAT32_MAX, SMALLEST_NORMAL, float32
from python_ref.state.schedules import Factors, Profile, Torch

_SMALLEST = 2.0**-149


@dataclass(frozen=True)
class Adapter:
    """A setting that is outside is replaced, so that the rest of its program still runs."""

    bounds: tuple[float, float] | None = None  # with them, all settings are positive and finite
    factors: Factors = "any"
    refuses_as_torch: bool = True  # a constructor's factors that are out of range
    has_defaults: bool = True
    step_updates: bool = False

    @classmethod
    def of(cls, profile: Profile, lacks: Iterable[str] = ()) -> Self:
        lacks, factors = set(lacks), profile.factors
        if factors == "any" and (profile.min_scale, profile.max_scale) != (-math.inf, math.inf):
            factors = "ordinary"  # ports with one and the same floor disagree on NaN, for one
        bounds = max(profile.min_scale, _SMALLEST), min(profile.max_scale, FLOAT32_MAX)
        return cls(
            None if factors == "any" else bounds,
            "2 and 0.5" if Lack.FACTORS in lacks else factors,
            isinstance(profile, Torch) and Lack.FACTORS not in lacks,
            isinstance(profile, Torch) and Feature.DEFAULTS not in lacks,
            Lack.UPDATE in lacks,
        )

    def __call__(self, program: ops.Program) -> ops.Program:
        return program if self == Adapter() else repaired(self._calls(program))

    def keeps(self, program: ops.Program) -> bool:
        """A program may end at a step, before the update that belongs to it."""
        return self == Adapter() or repr(self(program)[: len(program)]) == repr(program)

    def limits(self) -> Iterator[str]:
        if self.bounds:
            lowest, highest = self.bounds
            scales = f" from {lowest:g}" if lowest > _SMALLEST else ""
            scales += f" up to {highest:g}" if highest < FLOAT32_MAX else ""
            yield f"only positive, finite settings{scales and ', and scales'}{scales}"
        if self.factors in ("reciprocal", "2 and 0.5"):
            yield f"only factors that are {self.factors}"
        if self.step_updates:
            yield "step and update as one call"

    def _calls(self, program: Iterable[ops.Op]) -> Iterator[ops.Op]:
        for op in program:
            if not (self.step_updates and isinstance(op, ops.Update)):
                yield self._call(op)
            if self.step_updates and isinstance(op, ops.Step):
                yield ops.Update()

    def _call(self, op: ops.Op) -> ops.Op:
        match op:
            case ops.NewScaler():
                adapted = replace(op, init_scale=self._scale(op.init_scale))
                if is_accepted(op) or not self.refuses_as_torch:
                    adapted = replace(adapted, **self._settings(op))
                if adapted == ops.NewScaler() and not self.has_defaults:
                    return replace(adapted, growth_interval=1999)  # so that the settings are passed
                return adapted
            case ops.Load():
                return replace(op, scale=self._scale(op.scale), **self._settings(op))
            case ops.UpdateTo():
                return ops.UpdateTo(self._scale(op.scale))
            case ops.SetGrowthFactor():
                return ops.SetGrowthFactor(self._growth(op.value))
            case ops.SetBackoffFactor():
                return ops.SetBackoffFactor(self._backoff(op.value))
            case ops.SetGrowthInterval():
                return ops.SetGrowthInterval(self._interval(op.value))
            case ops.Repeat():
                return replace(op, calls=tuple(self._calls(op.calls)))
        return op

    def _settings(self, op: ops.NewScaler | ops.Load) -> dict[str, float]:
        growth, backoff = self._growth(op.growth_factor), self._backoff(op.backoff_factor)
        return {
            "growth_factor": growth,
            "backoff_factor": 1 / growth if self.factors == "reciprocal" else backoff,
            "growth_interval": self._interval(op.growth_interval),
        }

    def _scale(self, scale: float) -> float:
        """A scale that is outside comes close to the bound, where a port is most likely wrong."""
        if not self.bounds or self.bounds[0] <= scale <= self.bounds[1]:
            return scale
        lowest, highest = self.bounds
        near = highest / 4 if scale > highest else 4 * lowest if lowest > _SMALLEST else 4.0
        return min(max(near, lowest), highest)

    def _growth(self, factor: float) -> float:
        fits = self.factors != "2 and 0.5" and factor > 1 and float32(factor) < 1 / SMALLEST_NORMAL
        return factor if fits or self.factors == "any" else 2.0

    def _backoff(self, factor: float) -> float:
        fits = self.factors != "2 and 0.5" and SMALLEST_NORMAL <= factor < 1
        return factor if fits or self.factors == "any" else 0.5

    def _interval(self, interval: int) -> int:
        return max(interval, 1) if self.bounds else interval
