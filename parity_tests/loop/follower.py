"""One gradient, looked at after every torch call of one step, to find the line that spoils it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from parity_tests.loop.tensors import digest, plain
from parity_tests.loop.trace import Line, Touch

_BACKWARD = (torch.Tensor.backward, torch.autograd.backward)


class Follower(TorchFunctionMode):
    def __init__(self, touches: list[Touch], line: Callable[[], Line]) -> None:
        super().__init__()
        self._touches, self._line = touches, line
        self._weight: torch.Tensor | None = None
        self._scale: float | None = None
        self._last = b""

    def start(self, weight: torch.Tensor, scale: float) -> None:
        self._scale = scale
        self._last = self._digest(weight)
        self._touches.append(Touch("left over", self._line(), self._last))
        self._weight = weight

    def pause(self) -> torch.Tensor | None:
        weight, self._weight = self._weight, None
        return weight

    def resume_unscaled(self, weight: torch.Tensor) -> None:
        self._scale = None
        self._last = self._digest(weight)
        self._weight = weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._weight is not None and (now := self._digest(self._weight)) != self._last:
            self._last = now
            if func in _BACKWARD:
                self._touches.append(Touch("backward", self._line(), now))
            else:
                self._touches.append(
                    Touch("scaled" if self._scale else "unscaled", self._line(), now)
                )
        return result

    def _digest(self, weight: torch.Tensor) -> bytes:
        if weight.grad is None or not plain(weight.grad).any():
            return b""
        return digest(plain(weight.grad) / (self._scale or 1))
