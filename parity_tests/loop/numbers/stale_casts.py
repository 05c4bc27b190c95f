"""This finds the casts that autocast has cached in a pass without gradients, and uses again."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from parity_tests.loop.inside.places import users_line
from parity_tests.loop.numbers.calls import Calls
from parity_tests.loop.numbers.operators import HALVES, Call, is_readable, is_wrapped
from parity_tests.loop.patching import wrap
from parity_tests.loop.recording import Line

_Weights = dict[Tensor, Line]  # each with the line of the pass without gradients


class StaleCasts:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._casts: WeakKeyDictionary[torch.UntypedStorage, _Weights] = WeakKeyDictionary()
        self._results: WeakKeyDictionary[torch.UntypedStorage, _Weights] = WeakKeyDictionary()
        for name in ("half", "bfloat16", "to", "type", "type_as"):
            wrap(Tensor, name, self._cast_by_hand)

    def look_at(self, call: Call) -> None:
        weights = self.behind(call.inputs)
        if torch.is_grad_enabled():
            for tensor in call.inputs:
                weights |= self._casts.get(tensor.untyped_storage(), {})
        elif call.name == "_to_copy" and call.inputs and call.outputs:
            weight, cast = call.inputs[0], call.outputs[0]
            if weight.requires_grad and weight.is_leaf and cast.dtype in HALVES:
                line = self._calls.no_grad_line or users_line()
                self._casts[cast.untyped_storage()] = {weight: line}
        for output in call.outputs if weights else ():
            self._results[output.untyped_storage()] = weights

    def behind(self, tensors: list[Tensor]) -> _Weights:
        """Returns the weights whose stale casts went into these."""
        weights: _Weights = {}
        for tensor in filter(is_readable, tensors):
            weights |= self._results.get(tensor.untyped_storage(), {})
        return weights

    def _cast_by_hand(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A copy that the loop itself makes is meant to have no gradient."""
        result = original(*args, **kwargs)
        if self._casts and is_readable(result) and not is_wrapped(result):
            self._casts.pop(result.untyped_storage(), None)
        return result
