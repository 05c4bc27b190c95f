"""This finds moving averages of the weights, wherever they are kept, by their arithmetic."""

from collections import Counter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from parity_tests.loop.inside.places import users_line
from parity_tests.loop.inside.weights import Weights
from parity_tests.loop.recording import Line

_SCALING, _BLENDING = {"mul", "rmul"}, {"add", "iadd", "lerp", "sub", "isub"}


class Averages(TorchFunctionMode):
    """An average moves when a weight, or a multiple of it, is blended into a tensor like it."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.is_paused = False
        self._weights = weights
        self._multiples = WeakTensorKeyDictionary()
        self._moves: Counter[tuple[Line, int]] = Counter()

    def take(self) -> dict[Line, int]:
        """Returns how often each line has moved an average since the last call."""
        moves, self._moves = self._moves, Counter()
        return {line: times for (line, _), times in reversed(moves.most_common())}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").removeprefix("_foreach").strip("_")
        if name in _SCALING | _BLENDING and len(args) > 1 and not self.is_paused:
            first, second = (next(iter(tree_leaves(argument)), None) for argument in args[:2])
            if not getattr(result, "requires_grad", False):
                self._follow(name, first, second, result)
        return result

    def _follow(self, name: str, first: Any, second: Any, result: Any) -> None:
        if not isinstance(first, torch.Tensor):
            first, second = second, first
        if name in _SCALING:
            if isinstance(result, torch.Tensor) and (weight := self._source(first)) is not None:
                self._multiples[result] = weight
        elif name.endswith("sub") and not self._is_a_multiple(second):
            # A difference from a weight is no average yet, but one may be moved by a part of it.
            sources = {self._source(first), self._source(second)} - {None}
            if isinstance(result, torch.Tensor) and result is not first and len(sources) == 1:
                self._multiples[result] = sources.pop()
        elif isinstance(second, torch.Tensor) and first.shape == second.shape:
            weight = self._source(second)
            if weight is None and result is not first:
                first, weight = second, self._source(first)
            if weight is not None and not self._is_part_of_the_update(first, weight):
                self._moves[users_line(), weight] += 1

    def _is_a_multiple(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value in self._multiples

    def _source(self, tensor: Any) -> int | None:
        if not isinstance(tensor, torch.Tensor):
            return None
        return self._multiples.get(tensor, self._weights.stored_in(tensor))  # type: ignore[no-any-return]

    def _is_part_of_the_update(self, tensor: torch.Tensor, weight: int) -> bool:
        gradient = self._weights.tensors[weight].grad
        is_gradient = gradient is not None and not gradient.is_sparse and tensor.is_set_to(gradient)
        return is_gradient or self._source(tensor) is not None
