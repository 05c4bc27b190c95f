"""What a gradient scaler is, without tensors.

Every method returns a new state. One that raises has changed nothing, and raises the type that
torch raises.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Self

import numpy as np

FLOAT32_MAX = float(np.finfo(np.float32).max)


def float32(value: float) -> float:
    """The nearest float32, held in a double."""
    with np.errstate(over="ignore", under="ignore"):
        return float(np.float32(value))


class Stage(Enum):
    """How far one optimizer has come since the last update."""

    READY = auto()
    UNSCALED = auto()
    STEPPED = auto()


class Found(Enum):
    """What was in one optimizer's gradients *before* they were unscaled."""

    NOTHING = auto()
    FINITE = auto()
    OVERFLOW = auto()


@dataclass(frozen=True)
class Progress:
    stage: Stage = Stage.READY
    found: Found = Found.NOTHING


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

    def validated(self) -> Self:
        """Only construction checks the factors; setters and loads take any."""
        if not self.enabled:
            return replace(self, scale=1.0)
        if not self.growth_factor > 1:
            raise AssertionError(f"growth_factor must be above 1, not {self.growth_factor}.")
        if not self.backoff_factor < 1:
            raise AssertionError(f"backoff_factor must be below 1, not {self.backoff_factor}.")
        return self._with_scale(self.scale)

    def start(self) -> Self:
        """The first scaled loss starts the scaler, once and for all."""
        return self if self.started else replace(self, started=True, scale=float32(self.scale))

    def progress(self, optimizer: Hashable) -> Progress:
        return self.optimizers.get(optimizer, Progress())

    def inverse_scale(self) -> float:
        """Gradients are multiplied by this. Dividing them by the scale rounds differently."""
        with np.errstate(divide="ignore"):
            return float32(float(np.divide(1.0, self.scale)))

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

    def stepped(self, optimizer: Hashable) -> Self:
        self.require_steppable(optimizer)
        return self._with_progress(
            optimizer, Progress(Stage.STEPPED, self.progress(optimizer).found)
        )

    def update(self) -> Self:
        if not self.enabled:
            return self
        self.require_started("update")
        found = {progress.found for progress in self.optimizers.values()}
        if found <= {Found.NOTHING}:
            raise AssertionError("No gradients were checked. Call step() before update().")
        after = self._backed_off() if Found.OVERFLOW in found else self._counted_clean()
        return replace(after, optimizers={})

    def update_to(self, scale: float) -> Self:
        """A manual update forgets a pending overflow, and leaves the tracker alone."""
        if not self.enabled:
            return self
        self.require_started("update")
        return replace(self._with_scale(scale), optimizers={})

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

    def _backed_off(self) -> Self:
        # The product is a double, rounded once. There is no floor.
        return replace(self, scale=float32(self.scale * self.backoff_factor), tracker=0)

    def _counted_clean(self) -> Self:
        # Equality: a tracker that is past the interval never brings growth.
        if self.tracker + 1 != self.growth_interval:
            return replace(self, tracker=self.tracker + 1)
        grown = float32(self.scale * self.growth_factor)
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
