"""This looks at one gradient after every torch call of a step, to find the line that spoils it."""

import threading
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _push_mode

from parity_tests.loop.inside.places import users_line
from parity_tests.loop.inside.weights import digest, is_finite, plain
from parity_tests.loop.recording import Change


class Monitor(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.changes: list[Change] = []
        self._weight: torch.Tensor | None = None
        self._scale: float | None = None
        self._undo = 1.0  # dividing by this undoes a division by the scale
        self._last, self._is_finite = b"", True

    def start(self, weight: torch.Tensor, scale: float) -> None:
        """Only the first call has an effect."""
        if not self.changes:
            if threading.current_thread() is not threading.main_thread():
                _push_mode(self)  # a mode belongs to its thread
            self.resume(weight, scale)
            self.changes.append(Change("left over", users_line(), self._last))

    def pause(self) -> torch.Tensor | None:
        weight, self._weight = self._weight, None
        return weight

    def resume(self, weight: torch.Tensor, scale: float | None) -> None:
        """The scale is None once the gradient has been unscaled."""
        self._scale = scale
        self._undo = 1 / scale if scale else self._undo
        self._last = self._digest(weight)
        self._weight = weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._weight is not None and (now := self._digest(self._weight)) != self._last:
            is_divided = not self._scale and self._last == self._digest(self._weight, self._undo)
            self._last = now
            stage = "unscaled" if is_divided else "scaled"
            kind = "backward" if getattr(func, "__name__", "") == "backward" else stage
            gradient, was_finite = self._weight.grad, self._is_finite
            self._is_finite = gradient is None or is_finite(gradient)
            if gradient is not None and self._is_finite and not was_finite:
                kind = "repaired"
            self.changes.append(Change(kind, users_line(), now))
        return result

    def _digest(self, weight: torch.Tensor, divisor: float | None = None) -> bytes:
        if weight.grad is None or not plain(weight.grad).any():
            return b""
        return digest(plain(weight.grad) / (divisor or self._scale or 1))
