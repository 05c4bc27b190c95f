"""This is what one run of the loop is asked to do, and what was seen in it.

A weight or a scaler is known by a number, in the order in which the run met it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

Line = str | None  # FILE:LINE of the user's code, where that can be known
Slot = tuple[int, str]  # a weight, and "" for itself or the name of its optimizer state

MOST_OVERFLOWS = 8  # in a row, for a scaler with hysteresis


class Overflow(NamedTuple):
    step: int
    losses: int  # so many are scaled in that step; a loop that tries again gets clean ones
    without_nan: bool = False  # backward makes NaN of most infs, and some loops look only for NaN


class Conditions(NamedTuple):
    steps: int
    scale: float | None = None  # None runs the loop as written; a number runs it in float32
    staggered: bool = False  # every second scaler starts at half of it, to tell them apart
    backoff: float | None = None
    overflow: Overflow | None = None
    monitored: int | None = None  # the weight whose gradient is monitored through the last step

    def __str__(self) -> str:
        if self.overflow:
            return f"with an overflow injected at step {self.overflow.step}"
        return f"with autocast off, at scale {self.scale:g}" if self.scale else "as written"


class Scaling(NamedTuple):
    line: Line
    scaler: int
    scale: float
    accumulates: bool  # an earlier loss of this step has left gradients


class Inspection(NamedTuple):
    """A scaler looks at an optimizer's gradients for the first time, in `unscale_` or `step`."""

    line: Line
    scaler: int
    weights: frozenset[int]
    overflow: bool
    was_injected: bool


class DirectStep(NamedTuple):
    """This is an `optimizer.step()` that no scaler called."""

    line: Line
    weights: frozenset[int]


class Update(NamedTuple):
    line: Line
    scaler: int
    before: float
    after: float
    by_hand: bool  # the loop gave the scale, or took away the backoff


class Change(NamedTuple):
    """The monitored gradient has changed. The digest is of its value with the scale taken out."""

    kind: str  # left over, backward, scaled or unscaled
    line: Line
    digest: bytes


@dataclass
class RecordedStep:
    """It lasts from a first `scale()` to the first one after `update()`."""

    number: int
    scalings: list[Scaling] = field(default_factory=list)
    inspections: list[Inspection] = field(default_factory=list)
    direct_steps: list[DirectStep] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    before: dict[int, bytes] = field(default_factory=dict)
    after: dict[int, bytes] = field(default_factory=dict)
    non_finite: list[int] = field(default_factory=list)
    in_caching_region: list[Line] = field(default_factory=list)
    schedulers: list[Line] = field(default_factory=list)
    # Only where an overflow was injected and backward met it:
    is_injected: bool = False
    changed: list[Slot] = field(default_factory=list)  # up to the last step() or update()
    changed_later: list[Slot] = field(default_factory=list)

    @property
    def scale(self) -> float:
        return self.scalings[0].scale

    @property
    def overflowed(self) -> bool:
        return any(inspection.overflow for inspection in self.inspections)

    @property
    def inspected(self) -> frozenset[int]:
        return frozenset().union(*(inspection.weights for inspection in self.inspections))

    @property
    def moved(self) -> set[int]:
        return {weight for weight, digest in self.before.items() if self.after[weight] != digest}

    @property
    def trains(self) -> bool:
        """It trains if it moves a weight that the scaler answers for."""
        return not self.overflowed and bool(self.moved & (self.inspected or self.moved))


@dataclass
class Recording:
    conditions: Conditions
    steps: list[RecordedStep] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    was_stopped: bool = False
    error: BaseException | None = None
    has_scaled: bool = False
    has_disabled_scaler: bool = False
    has_float16_gradients: bool = False
    spoilt_buffers: list[tuple[int, str]] = field(default_factory=list)  # since which step
    changes: list[Change] = field(default_factory=list)

    def name(self, tensor: Slot) -> str:
        weight, state = tensor
        return f"{state} of {self.names[weight]}" if state else self.names[weight]


Rerun = Callable[[Conditions], Recording]
Progress = Callable[[str], None]  # is told where the loop is, in case it hangs or dies there
