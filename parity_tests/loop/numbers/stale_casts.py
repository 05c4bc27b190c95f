"""This finds the casts that autocast has cached in a pass without gradients, and uses again."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from parity_tests.loop.inside.places import users_line
from parity_tests.loop.numbers.calls import Calls
from parity_tests.loop.numbers.operators import Call
from parity_tests.loop.recording import Line


class StaleCasts:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._made: WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, Line]]
        self._made = WeakKeyDictionary()
        self._used: list[tuple[Tensor, Line]] = []

    def look_at(self, call: Call) -> None:
        if torch.is_grad_enabled():
            made = (self._made.pop(tensor.untyped_storage(), None) for tensor in call.inputs)
            self._used += filter(None, made)
        elif call.name == "_to_copy" and call.inputs and call.outputs:
            weight = call.inputs[0]
            if weight.requires_grad and weight.is_leaf:
                line = self._calls.no_grad_line or users_line()
                self._made[call.outputs[0].untyped_storage()] = weight, line

    def take(self) -> list[tuple[Tensor, Line]]:
        """Returns the weights whose casts were used again, each with the line of the first pass."""
        used, self._used = self._used, []
        return used
