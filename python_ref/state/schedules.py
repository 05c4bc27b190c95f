"""Scalers move their scale by these rules: torch's, and the profiles of five others.

A profile's fields are its options, and their defaults are its package's.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from python_ref.state.floats import FLOAT32_MAX, SMALLEST_NORMAL, float32

# Beyond "any", the scale, both factors and the interval are positive and finite.
Factors = Literal["any", "ordinary", "reciprocal", "2 and 0.5"]


class Position(NamedTuple):
    """These are a scaler's numbers at an update."""

    scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    tracker: int = 0
    in_a_row: int = 0  # overflows, this one included
    spent: int = 0  # of a budget of overflows

    @property
    def is_due(self) -> bool:
        """This tests equality, so a tracker that is past the interval never brings growth."""
        return self.tracker + 1 == self.growth_interval


class Move(NamedTuple):
    scale: float
    tracker: int = 0
    spent: int = 0


class Profile:
    factors: ClassVar[Factors] = "ordinary"  # those that it is defined for
    rule: ClassVar[str] = "The scale moves as the oracle's does."
    otherwise: ClassVar[str] = ""  # what its package does otherwise than torch, beyond this rule
    min_scale: float = -math.inf
    max_scale: float = math.inf
    hysteresis: int = 1
    max_consecutive_skips: float = math.inf

    def after_overflow(self, at: Position) -> Move:
        raise NotImplementedError

    def after_clean(self, at: Position) -> Move:
        raise NotImplementedError

    def held(self, scale: float, is_started: bool) -> float:
        """Returns what is stored of a scale that is set by hand."""
        return float32(scale) if is_started else float(scale)

    def gives_up(self, at: Position) -> bool:
        """Says whether this overflow ends in an error."""
        return False


@dataclass(frozen=True)
class Torch(Profile):
    """The options are our limits, which torch does not have. By default they change nothing."""

    min_scale: float = -math.inf
    max_scale: float = math.inf
    hysteresis: int = 1  # back off only from this many overflows in a row on
    max_consecutive_skips: float = math.inf
    factors = "any"
    rule = "The scale backs off after an overflow, and grows after an interval of clean updates."

    def after_overflow(self, at: Position) -> Move:
        is_due = at.in_a_row >= self.hysteresis
        return Move(self._times(at.scale, at.backoff_factor) if is_due else at.scale)

    def after_clean(self, at: Position) -> Move:
        if not at.is_due:
            return Move(at.scale, at.tracker + 1)
        grown = self._times(at.scale, at.growth_factor)
        return Move(grown if math.isfinite(grown) else at.scale)

    def gives_up(self, at: Position) -> bool:
        return at.in_a_row >= self.max_consecutive_skips

    def _times(self, scale: float, factor: float) -> float:
        """The product is a double, rounded once. A bound stops a move, and never starts one."""
        moved, lowest, highest = map(float32, (scale * factor, self.min_scale, self.max_scale))
        if moved < lowest and moved < scale:
            return min(scale, lowest)
        if moved > highest and moved > scale:
            return max(scale, highest)
        return moved


class _InFloat32(Profile):
    def held(self, scale: float, is_started: bool) -> float:
        return float32(scale)


@dataclass(frozen=True)
class Megatron(_InFloat32):
    min_scale: float = 1.0
    hysteresis: int = 2
    rule = (
        "Each overflow spends one of a budget that only growth refills, and backs off once that "
        "is spent. Factors are float32, and the scale can grow to infinity."
    )
    otherwise = "refuses settings that are not positive"

    def after_overflow(self, at: Position) -> Move:
        lower = max(_times(at.scale, at.backoff_factor), float32(self.min_scale))
        return Move(lower if at.spent + 1 >= self.hysteresis else at.scale, 0, at.spent + 1)

    def after_clean(self, at: Position) -> Move:
        if at.is_due:
            return Move(_times(at.scale, at.growth_factor))
        return Move(at.scale, at.tracker + 1, at.spent)


@dataclass(frozen=True)
class DeepSpeed(Profile):
    min_scale: float = 1.0
    hysteresis: int = 2
    consecutive_hysteresis: bool = False
    raise_error_at_min_scale: bool = False  # the package's is True
    factors = "2 and 0.5"
    rule = (
        "Each overflow spends one of a budget that growth refills, and halves the scale once that "
        "is spent. The first growth after an overflow is one update late. The scale is a double."
    )
    otherwise = "grows the scale before it unscales, which halves that step's gradients"

    def after_overflow(self, at: Position) -> Move:
        if at.spent + 1 < self.hysteresis:
            return Move(at.scale, 0, at.spent + 1)
        tracker = at.tracker if self.gives_up(at) else 0  # it raises before it notes the overflow
        return Move(max(at.scale / 2, self.min_scale), tracker, at.spent)

    def after_clean(self, at: Position) -> Move:
        if at.tracker > 0 and at.tracker % at.growth_interval == 0:
            return Move(at.scale * 2, at.tracker + 1)
        return Move(at.scale, at.tracker + 1, 0 if self.consecutive_hysteresis else at.spent)

    def held(self, scale: float, is_started: bool) -> float:
        return float(scale)

    def gives_up(self, at: Position) -> bool:
        is_stuck = at.spent + 1 >= self.hysteresis and at.scale == self.min_scale
        return is_stuck and self.raise_error_at_min_scale


@dataclass(frozen=True)
class Keras(_InFloat32):
    factors = "2 and 0.5"
    rule = "An overflow halves the scale, and an interval of clean updates doubles it, to infinity."
    otherwise = "divides, leaves gradients scaled, takes no sparse ones, and updates in its step"

    def after_overflow(self, at: Position) -> Move:
        return Move(_times(at.scale, 0.5))

    def after_clean(self, at: Position) -> Move:
        return Move(_times(at.scale, 2)) if at.is_due else Move(at.scale, at.tracker + 1)


@dataclass(frozen=True)
class Jmp(_InFloat32):
    min_scale: float = 1.0
    factors = "reciprocal"
    rule = "An overflow divides the scale by the float32 growth factor, and growth stays finite."
    otherwise = "tests after unscaling, flushes subnormal gradients, and has no float64"

    def after_overflow(self, at: Position) -> Move:
        return Move(max(float32(at.scale / float32(at.growth_factor)), float32(self.min_scale)))

    def after_clean(self, at: Position) -> Move:
        if not at.is_due:
            return Move(at.scale, at.tracker + 1)
        grown = _times(at.scale, at.growth_factor)
        return Move(grown if math.isfinite(grown) else at.scale)


@dataclass(frozen=True)
class Flax(Profile):
    min_scale: float = SMALLEST_NORMAL
    rule = (
        "Growth comes one update after the interval, and stops at the largest float32. "
        "Factors are float32."
    )
    otherwise = "divides, tests after unscaling, flushes subnormal gradients, and takes any factor"

    def after_overflow(self, at: Position) -> Move:
        return Move(max(_times(at.scale, at.backoff_factor), float32(self.min_scale)))

    def after_clean(self, at: Position) -> Move:
        if at.tracker == at.growth_interval:
            return Move(min(_times(at.scale, at.growth_factor), FLOAT32_MAX))
        return Move(at.scale, at.tracker + 1)


def _times(scale: float, factor: float) -> float:
    """Multiplies in float32, which rounds the factor first."""
    return float32(scale * float32(factor))


PROFILES: dict[str, type[Profile]] = {
    kind.__name__.lower(): kind for kind in (Torch, Megatron, DeepSpeed, Keras, Jmp, Flax)
}
