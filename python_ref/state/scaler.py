"""What a gradient scaler is, without tensors.

Every method returns a new state. One that raises has changed nothing, and raises the type that
torch raises.
"""

import ctypes
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple, Self

FLOAT32_MAX = (2 - 2**-23) * 2**127


def float32(value: float) -> float:
    """The nearest float32, held in a double."""
    return ctypes.c_float(value).value


class Stage(Enum):
    """How far one optimizer has come since the last update."""

    READY = auto()
    UNSCALED = auto()
    STEPPED = auto()


class Found(IntEnum):
    """What was in one optimizer's gradients *before* they were unscaled, the worst last."""

    NOTHING = auto()
    FINITE = auto()
    OVERFLOW = auto()


@dataclass(frozen=True)
class Progress:
    stage: Stage = Stage.READY
    found: Found = Found.NOTHING


@dataclass(frozen=True)
class Guards:
    """What torch does not have. At these values they change nothing."""

    min_scale: float = -math.inf
    max_scale: float = math.inf
    hysteresis: int = 1  # back off only from this many overflows in a row on
    max_consecutive_skips: float = math.inf

    def bounded(self, scale: float, moved: float) -> float:
        """A bound stops a move. It never starts one, on a scale that was put beyond it by hand."""
        lowest, highest = float32(self.min_scale), float32(self.max_scale)
        if moved < lowest and moved < scale:
            return min(scale, lowest)
        if moved > highest and moved > scale:
            return max(scale, highest)
        return moved


class Skips(NamedTuple):
    """How many iterations had an overflow, in any optimizer."""

    total: int = 0
    consecutive: int = 0


@dataclass(frozen=True)
class Scaler:
    scale: float = 65536.0  # a double until the start, a float32 from then on
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True
    tracker: int = 0  # clean updates since the last overflow or growth
    started: bool = False
    optimizers: Mapping[Hashable, Progress] = field(default_factory=dict)
    guards: Guards = Guards()
    skips: Skips = field(default_factory=Skips)

    def validated(self) -> Self:
        """Only construction checks the factors; setters and loads take any."""
        if not self.enabled:
            return replace(self, scale=1.0)
        if not self.growth_factor > 1:
            raise AssertionError(f"growth_factor must be above 1, not {self.growth_factor}.")
        if not self.backoff_factor < 1:
            raise AssertionError(f"backoff_factor must be below 1, not {self.backoff_factor}.")
        lowest, highest = float32(self.guards.min_scale), float32(self.guards.max_scale)
        if not lowest <= highest or float32(self.scale) < lowest or float32(self.scale) > highest:
            raise ValueError("init_scale must lie between min_scale and max_scale.")
        if not (self.guards.hysteresis >= 1 and self.guards.max_consecutive_skips >= 1):
            raise ValueError("hysteresis and max_consecutive_skips must be at least 1.")
        return self._with_scale(self.scale)

    def start(self) -> Self:
        """The first scaled loss starts the scaler, once and for all."""
        return self if self.started else replace(self, started=True, scale=float32(self.scale))

    def progress(self, optimizer: Hashable) -> Progress:
        return self.optimizers.get(optimizer, Progress())

    def inverse_scale(self) -> float:
        """Gradients are multiplied by this. Dividing them by the scale rounds differently."""
        return float32(1 / self.scale) if self.scale else math.copysign(math.inf, self.scale)

    def require_unscalable(self, optimizer: Hashable) -> None:
        self.require_started("unscale_")
        if self.progress(optimizer).stage is not Stage.READY:
            raise RuntimeError("These gradients are unscaled already. Call update() first.")

    def unscaled(self, optimizer: Hashable, found: Found) -> Self:
        self.require_unscalable(optimizer)
        return self._with_progress(optimizer, Progress(Stage.UNSCALED, found))

    def require_steppable(self, optimizer: Hashable) -> None:
        self.require_started("step")
        if self.progress(optimizer).stage is Stage.STEPPED:
            raise RuntimeError("This optimizer has had its step. Call update() first.")

    def takes_step(self, optimizer: Hashable) -> bool:
        """Decided by what unscaling found, whatever has happened to the gradients since."""
        found = self.progress(optimizer).found
        if found is Found.NOTHING:
            raise AssertionError("This optimizer had no gradients. Call backward() before step().")
        return found is Found.FINITE

    def checked(self, optimizer: Hashable, found: Found) -> Self:
        """For a fused optimizer, which is checked here but unscales and skips by itself."""
        return self._with_progress(optimizer, Progress(Stage.READY, found))

    def stepped(self, optimizer: Hashable) -> Self:
        self.require_steppable(optimizer)
        return self._with_progress(
            optimizer, Progress(Stage.STEPPED, self.progress(optimizer).found)
        )

    def update(self) -> Self:
        if not self.enabled:
            return self
        self.require_started("update")
        found = self.worst_found
        if found is Found.NOTHING:
            raise AssertionError("No gradients were checked. Call step() before update().")
        ended = self._ended()
        return ended._backed_off() if found is Found.OVERFLOW else ended._counted_clean()

    def update_to(self, scale: float) -> Self:
        """A pending overflow brings no backoff, and the tracker stays."""
        if not self.enabled:
            return self
        self.require_started("update")
        return self._with_scale(scale)._ended()

    def save(self) -> dict[str, Any]:
        if not self.enabled:
            return {}
        return {key: getattr(self, name) for key, name in _SAVED.items()}

    def load(self, saved: Mapping[str, Any]) -> Self:
        """Loading neither starts the scaler nor ends the iteration."""
        if not self.enabled:
            return self
        if not saved:
            raise RuntimeError("This state is empty, as a disabled scaler saves it. Skip the load.")
        loaded = replace(self, **{name: saved[key] for key, name in _SAVED.items()})
        return loaded._with_scale(loaded.scale)

    def require_started(self, call: str) -> None:
        if not self.started:
            raise AssertionError(f"{call}() came before any scaled loss. Call scale(loss) first.")

    @property
    def has_collapsed(self) -> bool:
        return self.skips.consecutive >= self.guards.max_consecutive_skips

    @property
    def worst_found(self) -> Found:
        return max((progress.found for progress in self.optimizers.values()), default=Found.NOTHING)

    @property
    def is_due_to_grow(self) -> bool:
        """Equality: a tracker that is past the interval never brings growth."""
        return self.tracker + 1 == self.growth_interval

    def _ended(self) -> Self:
        total, consecutive = self.skips
        skips = {
            Found.NOTHING: self.skips,
            Found.FINITE: Skips(total, 0),
            Found.OVERFLOW: Skips(total + 1, consecutive + 1),
        }
        return replace(self, optimizers={}, skips=skips[self.worst_found])

    def _times(self, factor: float) -> float:
        # The product is a double, rounded once. Without guards there is no floor.
        return self.guards.bounded(self.scale, float32(self.scale * factor))

    def _backed_off(self) -> Self:
        is_due = self.skips.consecutive >= self.guards.hysteresis
        scale = self._times(self.backoff_factor) if is_due else self.scale
        return replace(self, scale=scale, tracker=0)

    def _counted_clean(self) -> Self:
        if not self.is_due_to_grow:
            return replace(self, tracker=self.tracker + 1)
        grown = self._times(self.growth_factor)
        return replace(self, scale=grown if math.isfinite(grown) else self.scale, tracker=0)

    def _with_scale(self, scale: float) -> Self:
        if FLOAT32_MAX < abs(scale) < math.inf:
            raise RuntimeError(f"A scale of {scale} does not fit a float32. Use a smaller one.")
        return replace(self, scale=float32(scale) if self.started else float(scale))

    def _with_progress(self, optimizer: Hashable, progress: Progress) -> Self:
        return replace(self, optimizers={**self.optimizers, optimizer: progress})


_SAVED = {
    "scale": "scale",
    "growth_factor": "growth_factor",
    "backoff_factor": "backoff_factor",
    "growth_interval": "growth_interval",
    "_growth_tracker": "tracker",
}
