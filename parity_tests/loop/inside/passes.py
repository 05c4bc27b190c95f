"""This follows the forward passes, and spoils the output of one if the run asks for that."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from parity_tests.loop.inside.patches import is_in_backward
from parity_tests.loop.inside.steps import Steps
from parity_tests.loop.patching import wrap


class _Thread(threading.local):
    depth = 0


class Passes:
    def __init__(self, steps: Steps) -> None:
        self._steps, self._thread = steps, _Thread()
        self._count, self._has_spoilt_one = 0, False
        wrap(torch.nn.Module, "__call__", self._call)

    def take(self) -> int:
        """Returns how many have made something to differentiate since the last call."""
        count, self._count = self._count, 0
        return count

    def _call(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        steps = self._steps
        is_outermost = not self._thread.depth and not is_in_backward()
        if is_outermost:
            steps.look_at_buffers(is_going_forward=True)
            if steps.injection and steps.is_over:
                steps.injection.before_forward()
        steps.modules.add(module)
        self._thread.depth += 1
        try:
            output = steps.probe.forward(partial(original, module, *args, **kwargs), module)
        finally:
            self._thread.depth -= 1
        if is_outermost and any(getattr(leaf, "grad_fn", None) for leaf in tree_leaves(output)):
            self._count += 1
            steps.probe.look_at_pass(self._count, tree_leaves(output))
            return self._spoilt_if_asked(output)
        return output

    def _spoilt_if_asked(self, output: Any) -> Any:
        overflow = self._steps.overflow
        is_asked = overflow and overflow.in_forward and overflow.step == self._steps.coming
        if not overflow or not is_asked or self._has_spoilt_one:
            return output
        self._has_spoilt_one, bad = True, math.inf if overflow.without_nan else math.nan
        return tree_map_only(torch.Tensor, lambda t: t + bad if t.grad_fn else t, output)
