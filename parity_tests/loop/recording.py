"""This is what one run of the loop is asked to do, and what was seen in it.

A weight or a scaler is known by a number, in the order in which the run met it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from parity_tests.loop.numbers.seen import Gradient, Numbers

Line = str | None  # FILE:LINE of the user's code, where that can be known
Slot = tuple[int, str]  # a weight, and "" for itself or the name of its optimizer state

MOST_OVERFLOWS = 8  # in a row, for a scaler with hysteresis


class Overflow(NamedTuple):
    step: int
    losses: int  # so many are scaled in that step; a loop that tries again gets clean ones
    without_nan: bool = False  # backward makes NaN of most infs, and some loops look only for NaN
    in_forward: bool = False  # a model's output is spoilt, so that the loop sees it in the loss
    rank: int | None = None  # None is every rank
    lasts: bool = False  # every later step overflows too

    def __str__(self) -> str:
        what = "an overflow without NaN" if self.without_nan else "an overflow"
        if self.in_forward:
            what = "an infinite output" if self.without_nan else "a NaN loss"
        where = "" if self.rank is None else f" on rank {self.rank} alone"
        when = f"from step {self.step} on" if self.lasts else f"at step {self.step}"
        return f"{what} injected {when}{where}"


class Conditions(NamedTuple):
    steps: int
    scale: float | None = None  # None runs the loop as written; a number runs it in float32
    staggered: bool = False  # every second scaler starts at half of it, to tell them apart
    backoff: float | None = None
    overflow: Overflow | None = None
    monitored: int | None = None  # the weight whose gradient is monitored through the last step
    examined: frozenset[int] = frozenset()  # the steps in which every operator is looked at
    finds_averages: bool = False
    measures_by_hand: bool = False
    has_scaler: bool = False  # this is known to come, so the steps before it do not count
    cards: int = 1  # the stand-in has at least so many
    seconds: float | None = None  # it is stopped once it has been stepping for so long
    is_repeat: bool = False  # runs are remembered by their conditions, so this asks for a new one

    def __str__(self) -> str:
        if self.overflow:
            return f"with {self.overflow}"
        if self.examined:
            return "as written, to look at every operator"
        return f"with autocast off, at scale {self.scale:g}" if self.scale else "as written"


class Scaling(NamedTuple):
    """A loss is scaled. In a loop with no scaler, this is a backward pass at a scale of 1."""

    line: Line
    scaler: int
    scale: float
    accumulates: bool  # an earlier loss of this step has left gradients
    is_finite: bool


class Inspection(NamedTuple):
    """A scaler looks at an optimizer's gradients for the first time, in `unscale_` or `step`."""

    line: Line
    scaler: int
    weights: frozenset[int]
    non_finite: frozenset[int]
    reached: frozenset[int]  # by an injected overflow

    @property
    def overflow(self) -> bool:
        return bool(self.non_finite)


class DirectStep(NamedTuple):
    """This is an `optimizer.step()` that no scaler called."""

    line: Line
    weights: frozenset[int]
    is_plain: bool  # its gradients are finite, and come from a loss that was never scaled


class Update(NamedTuple):
    line: Line
    scaler: int
    before: float
    after: float
    by_hand: bool  # the loop gave the scale, or took away the backoff


class Change(NamedTuple):
    """The monitored gradient has changed. The digest is of its value with the scale taken out."""

    kind: str  # left over, backward, scaled, unscaled or repaired
    line: Line
    digest: bytes


class Event(NamedTuple):
    step: int
    line: Line


class Place(NamedTuple):
    line: Line = None
    waits_for_ranks: bool = False


class Failure(NamedTuple):
    """The run has raised, died or hung."""

    what: str  # it completes "the loop ..."
    details: str = ""
    line: Line = None
    is_hang: bool = False
    is_between_ranks: bool = False  # they wait for one another, or a call that joins them failed


@dataclass
class RecordedStep:
    """It is recorded from a first `scale()` to the first one after `update()`.

    With no scaler, these are a backward pass and the optimizer's step.
    """

    number: int
    passes: int = 0  # the calls of a model or a criterion that lead up to its losses
    scalings: list[Scaling] = field(default_factory=list)
    inspections: list[Inspection] = field(default_factory=list)
    direct_steps: list[DirectStep] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    reached: list[int] = field(default_factory=list)  # weights, by each loss; none by a loss of 0
    with_gradient: set[int] = field(default_factory=set)
    with_nonzero_gradient: set[int] = field(default_factory=set)
    gradients: dict[int, Gradient] = field(default_factory=dict)  # not in a run with an overflow
    before: dict[int, bytes] = field(default_factory=dict)
    after: dict[int, bytes] = field(default_factory=dict)
    non_finite: list[int] = field(default_factory=list)
    in_caching_region: list[Line] = field(default_factory=list)
    early_updates: list[Line] = field(default_factory=list)  # an optimizer came after these
    # Only where the conditions ask for it:
    averages: dict[Line, int] = field(default_factory=dict)  # how often each moved
    by_hand: dict[int, float] = field(default_factory=dict)  # how far each weight was moved
    # Only where an overflow was injected and backward met it:
    is_injected: bool = False
    changed: list[Slot] = field(default_factory=list)  # up to the last step() or update()
    changed_later: list[Slot] = field(default_factory=list)

    @property
    def scale(self) -> float:
        return self.scalings[0].scale

    @property
    def has_finite_losses(self) -> bool:
        return all(scaling.is_finite for scaling in self.scalings)

    @property
    def overflowed(self) -> bool:
        return any(inspection.overflow for inspection in self.inspections)

    @property
    def inspected(self) -> frozenset[int]:
        return frozenset().union(*(inspection.weights for inspection in self.inspections))

    @property
    def bypasses(self) -> list[DirectStep]:
        return [direct for direct in self.direct_steps if not direct.is_plain]

    @property
    def held(self) -> set[int]:
        """These are the weights that an injected overflow must keep as they are."""
        reached = (i for i in self.inspections if i.overflow or i.reached)
        return {weight for inspection in reached for weight in inspection.weights}

    @property
    def moved(self) -> set[int]:
        return {weight for weight, digest in self.before.items() if self.after[weight] != digest}

    @property
    def trains(self) -> bool:
        """It trains if it moves a weight that the scaler answers for."""
        return not self.overflowed and bool(self.moved & (self.inspected or self.moved))


@dataclass
class Recording:
    """This is what one process did in one run."""

    conditions: Conditions
    steps: list[RecordedStep] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    rank: int = 0
    ranks: int = 0  # 0 if it has no process group
    has_losses: bool = False
    has_scaled: bool = False
    has_disabled_scaler: bool = False
    has_region: bool = False
    on_stand_in: bool = False
    dtypes: set[str] = field(default_factory=set)  # the 16-bit ones that gradients pass through
    clears_cache_by_hand: bool = False
    scalers: dict[int, Line] = field(default_factory=dict)  # where each was made
    unscaled_float16: Event | None = None  # a plain step whose gradients passed through float16
    skipped_update: Event | None = None
    refused_on_cuda: Event | None = None
    spoilt_buffers: list[tuple[int, str]] = field(default_factory=list)  # since which step
    changes: list[Change] = field(default_factory=list)
    numbers: Numbers = field(default_factory=Numbers)
    was_stopped: bool = False
    has_ended: bool = False
    place: Place = field(default_factory=Place)
    error: Failure | None = None
    output: str = ""  # how the run's output ends, if it took no step

    @property
    def injected(self) -> list[RecordedStep]:
        return [step for step in self.steps if step.is_injected]

    def some(self, weights: list[int]) -> str:
        more = f" and {len(weights) - 1} more" if weights[1:] else ""
        return self.names[weights[0]] + more

    def name(self, tensor: Slot) -> str:
        weight, state = tensor
        return f"{state} of {self.names[weight]}" if state else self.names[weight]


Rerun = Callable[[Conditions], Recording]
RerunAll = Callable[[Conditions], list[Recording]]  # one for each process that trains
Progress = Callable[[str], None]
