"""This holds a recorded path to the eager model, which runs here with nothing around it."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from parity_tests.export import replay
from parity_tests.export.batch import Batch
from parity_tests.export.graph import finished
from parity_tests.export.nodes import Node
from parity_tests.export.situations import Situation
from parity_tests.export.weights import Weights
from python_ref._digest import digest

Results = dict[str, str]


def of_the_model(model: nn.Module, weights: Weights, situation: Situation, batch: Batch) -> Results:
    def call() -> dict[str, Tensor]:
        outputs = batch.copy().given_to(model)
        replaced.update((weight.index, new) for weight, new in weights.take_back_replaced())
        return outputs

    replaced: dict[int, Tensor] = {}
    try:
        return dict(_results(call, situation, weights, lambda: [
            replaced.get(weight.index, weight.tensor) for weight in weights.all
        ]))  # fmt: skip
    finally:
        for weight in weights.all:
            weight.tensor.grad = None


def of_the_path(path: list[Node], weights: Weights, situation: Situation, batch: Batch) -> Results:
    def call() -> dict[str, Tensor]:
        return replay.run(finished(path), copies, list(batch.copy().tensors.values()))

    copies = [weight.for_a_trial() for weight in weights.all]
    return dict(_results(call, situation, weights, lambda: copies))


def first_difference(one: Results, other: Results) -> str | None:
    return next((what for what in one | other if one.get(what) != other.get(what)), None)


def of_outputs(outputs: dict[str, Tensor]) -> Results:
    return {f"the result {name!r}": _text(tensor) for name, tensor in outputs.items()}


def _results(
    call: Callable[[], dict[str, Tensor]],
    situation: Situation,
    weights: Weights,
    tensors: Callable[[], list[Tensor]],
) -> Iterator[tuple[str, str]]:
    with situation.entered():
        outputs = call()
    yield from of_outputs(outputs).items()
    yield "the random state", digest(torch.get_rng_state())
    loss = next(iter(outputs.values()))
    if situation.training and loss.requires_grad and loss.is_floating_point():
        loss.sum().backward()
    named = list(zip(weights.all, tensors(), strict=True))
    for weight, tensor in reversed(named):
        if tensor.is_leaf and tensor.grad is not None:
            yield f"the gradient of {weight.name}", _text(tensor.grad)
    for weight, tensor in named:
        if weight.differs_from(tensor):
            yield f"the new value of {weight.name}", _text(tensor)


def _text(tensor: Tensor) -> str:
    if tensor.is_nested:
        return " ".join(map(_text, tensor.unbind()))
    return f"{tensor.dtype} {tensor.shape} {digest(tensor)}"
