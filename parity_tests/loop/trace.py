"""What one run of the loop is asked to do, and what was seen in it.

A weight or a scaler is known by a number, in the order in which the run met it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

Line = str | None  # FILE:LINE of the user's code, where that can be known
Tensor = tuple[int, str]  # a weight, and "" for itself or the name of its optimizer state

MOST_OVERFLOWS = 8  # in a row, for a scaler with hysteresis


@dataclass(frozen=True)
class Overflow:
    step: int
    losses: int  # so many are scaled in that step; a loop that tries again gets clean ones
    without_nan: bool = False  # backward makes NaN of most infs, and some loops look only for NaN


@dataclass(frozen=True)
class Plan:
    steps: int
    scale: float | None = None  # None runs the loop as written; a number runs it in float32
    staggered: bool = False  # every second scaler starts at half of it, to tell them apart
    backoff: float | None = None
    overflow: Overflow | None = None
    follow: int | None = None  # the weight whose gradient is followed through the last step

    def __str__(self) -> str:
        if self.overflow:
            return f"with an overflow injected at step {self.overflow.step}"
        return f"with autocast off, at scale {self.scale:g}" if self.scale else "as written"


@dataclass(frozen=True)
class Scaling:
    line: Line
    scaler: int
    scale: float
    accumulates: bool  # an earlier loss of this step has left gradients


@dataclass(frozen=True)
class Inspection:
    """A scaler's first look at an optimizer's gradients, in `unscale_` or `step`."""

    line: Line
    scaler: int
    weights: frozenset[int]
    overflow: bool
    was_injected: bool


@dataclass(frozen=True)
class DirectStep:
    """An `optimizer.step()` that no scaler called."""

    line: Line
    weights: frozenset[int]


@dataclass(frozen=True)
class Update:
    line: Line
    scaler: int
    before: float
    after: float
    by_hand: bool  # the loop gave the scale, or took away the backoff


@dataclass(frozen=True)
class Touch:
    """A change of the followed gradient. The digest is of its value with the scale taken out."""

    kind: Literal["left over", "backward", "scaled", "unscaled"]
    line: Line
    digest: bytes


@dataclass
class Step:
    """From a first `scale()` to the first one after `update()`."""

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
    changed: list[Tensor] = field(default_factory=list)  # up to the last step() or update()
    changed_later: list[Tensor] = field(default_factory=list)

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
        """Whether it moved a weight that the scaler answers for."""
        return not self.overflowed and bool(self.moved & (self.inspected or self.moved))


@dataclass
class Trace:
    plan: Plan
    steps: list[Step] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    was_stopped: bool = False
    error: BaseException | None = None
    has_scaled: bool = False
    has_disabled_scaler: bool = False
    has_float16_gradients: bool = False
    spoilt_buffers: list[tuple[int, str]] = field(default_factory=list)  # since which step
    touches: list[Touch] = field(default_factory=list)

    def name(self, tensor: Tensor) -> str:
        weight, state = tensor
        return f"{state} of {self.names[weight]}" if state else self.names[weight]


Run = Callable[[Plan], Trace]
