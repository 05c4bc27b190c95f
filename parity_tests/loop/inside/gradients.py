"""This keeps track of where each weight's present gradient has come from."""

from typing import Any, NamedTuple

import torch

from parity_tests.loop.inside.weights import Weights, graph_of
from parity_tests.loop.recording import Line

_MARK = "amp-parity: scaled"


class _Carried(NamedTuple):
    update: Line
    gradient: torch.Tensor | None


class Origins:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._scalers: dict[int, int] = {}  # of the weights whose gradient is still scaled
        self._unscaled: dict[int, bool] = {}  # whether that backward pass met float16
        self._carried: dict[int, _Carried] = {}  # scaled, and kept across an update()

    def scale(self, losses: list[torch.Tensor], scaler: int) -> None:
        nodes: list[Any] = [loss.grad_fn for loss in losses]
        for node in filter(None, nodes):
            node.metadata[_MARK] = scaler

    def backward(self, outputs: list[torch.Tensor]) -> None:
        self._forget_what_was_cleared()
        nodes = list(graph_of(outputs))
        weights = self._weights.behind(nodes)
        scaler = next((node.metadata[_MARK] for node in nodes if _MARK in node.metadata), None)
        if scaler is None:
            dtypes = {given.dtype for node in nodes for given in node._input_metadata}
            self._unscaled |= dict.fromkeys(weights, torch.float16 in dtypes)
        else:
            self._scalers |= dict.fromkeys(weights, scaler)
            self._unscaled = {w: half for w, half in self._unscaled.items() if w not in weights}

    def update(self, scaler: int, line: Line) -> None:
        for weight in [weight for weight, its in self._scalers.items() if its == scaler]:
            del self._scalers[weight]
            self._carried[weight] = _Carried(line, self._weights.tensors[weight].grad)

    def inspect(self, weights: frozenset[int]) -> list[Line]:
        """Returns the update() calls that these gradients have been kept across."""
        self._forget_what_was_cleared()
        for weight in weights:
            self._scalers.pop(weight, None)
            self._unscaled.pop(weight, None)
        return [self._carried.pop(weight).update for weight in weights & self._carried.keys()]

    def step_directly(self, weights: frozenset[int]) -> tuple[bool, bool]:
        """Returns whether this is a plain step, and whether its gradients met float16."""
        met = [self._unscaled.pop(weight) for weight in weights & self._unscaled.keys()]
        is_plain = bool(met) and not self._weights.with_non_finite_gradient(weights)
        return is_plain, is_plain and any(met)

    def _forget_what_was_cleared(self) -> None:
        self._carried = {
            weight: carried
            for weight, carried in self._carried.items()
            if self._weights.tensors[weight].grad is carried.gradient
            and self._weights.have_gradients([weight])
        }
