"""This makes the backward pass of one step overflow, and notes what that step then changes."""

import math
from contextlib import ExitStack
from functools import partial

import torch

from parity_tests.loop.inside.weights import Weights
from parity_tests.loop.recording import Overflow, RecordedStep, Slot


class Injection:
    def __init__(self, overflow: Overflow, step: RecordedStep, weights: Weights) -> None:
        self.reached: set[int] = set()  # the weights that a spoilt backward pass got to
        self._overflow, self._step, self._weights = overflow, step, weights
        self._hooks = ExitStack()
        self._is_spoiling = False  # the present backward pass comes from a spoilt loss
        self._hooked: set[int] = set()
        self._before = weights.with_state()
        self._earlier: list[Slot] = []  # these had changed before a plain step
        self._at_next_forward: list[Slot] | None = None

    def spoil(self, losses: list[torch.Tensor]) -> None:
        """The scaled loss itself stays finite, as it does in a real overflow."""
        if len(self._step.scalings) > self._overflow.losses:
            return
        for loss in losses:
            self._hooks.enter_context(loss.register_hook(self._at_loss))
        # The graph does not show the weights inside a reentrant checkpoint, so all get a hook.
        for weight, tensor in enumerate(self._weights.tensors):
            if tensor.requires_grad and weight not in self._hooked:
                self._hooked.add(weight)
                self._hooks.enter_context(tensor.register_hook(partial(self._at_weight, weight)))
                _put_the_last_hook_first(tensor)

    def before_backward(self) -> None:
        self._is_spoiling = False

    def after_step_or_update(self) -> None:
        self._step.changed, self._at_next_forward = self._changed(), None

    def before_a_plain_step(self) -> None:
        self._earlier = self._changed()

    def after_a_plain_step(self) -> None:
        """It has gradients of its own, so what it changes is no trace of the overflow."""
        self._before = self._weights.with_state()

    def before_forward(self) -> None:
        if self._at_next_forward is None:
            self._at_next_forward = self._changed()

    def end(self) -> None:
        """Forward may itself change a weight, and an evaluation may swap in others for a while."""
        self._hooks.close()
        self.before_forward()
        lasting = set(self._changed())
        self._step.changed_later = [t for t in self._at_next_forward or () if t in lasting]

    def _changed(self) -> list[Slot]:
        """New state does not count: a fused optimizer makes some even for a step it skips."""
        now = self._weights.with_state()
        changed = [key[1] for key, before in self._before.items() if now.get(key) != before]
        return self._earlier + changed

    def _at_loss(self, gradient: torch.Tensor) -> torch.Tensor:
        self._step.is_injected = self._is_spoiling = True
        return gradient * math.inf

    def _at_weight(self, weight: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if self._is_spoiling:
            self.reached.add(weight)
        if gradient is None or gradient.is_sparse or not self._overflow.without_nan:
            return gradient
        return gradient.nan_to_num(math.inf, math.inf, math.inf)


def _put_the_last_hook_first(tensor: torch.Tensor) -> None:
    """The loop's own hooks must get the overflow as a real one would reach them."""
    hooks = tensor._backward_hooks or {}
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)
