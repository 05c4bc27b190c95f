"""A model may override train() and eval(). In Java they do nothing but choose a graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from parity_tests.export.capture.python_state import State
from parity_tests.export.refusal import Refusal
from parity_tests.export.weights import Weights
from python_ref._operators import watching

_IN_JAVA = "but in Java that call only chooses a graph"


def require_a_plain_train(model: nn.Module, weights: Weights) -> None:
    with _leaving_it_the_same("train()", model, weights):
        _switch(model.train, "train()", weights)


def require_a_plain_eval(model: nn.Module, weights: Weights) -> None:
    with _leaving_it_the_same("eval() or the train() after it", model, weights):
        _switch(model.eval, "eval()", weights)
        _switch(model.train, "train()", weights)


def _switch(switch: Callable[[], object], name: str, weights: Weights) -> None:
    """Values would not tell: an adapter that is still 0 is merged without a trace."""

    def note(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = (it for it in tree_leaves((args, kwargs)) if isinstance(it, Tensor))
        used.extend(weights.under(it) for it in tensors if it.layout == torch.strided)
        return operator(*args, **kwargs)

    used: list[Any] = []
    try:
        with watching(note):
            switch()
    except Exception as error:
        raise Refusal(f"The model's {name} fails: {error!r}") from None
    for weight in filter(None, [*used, *weights.restore()]):
        raise Refusal(
            f"The model's {name} uses or changes {weight.name}, {_IN_JAVA}. Do that in forward, "
            "or switch it off."
        )


@contextmanager
def _leaving_it_the_same(name: str, model: nn.Module, weights: Weights) -> Iterator[None]:
    """A module that the user has put in evaluation mode stays so in Java, as export remarks."""
    resting, state = [module for module in model.modules() if not module.training], State(model)
    try:
        with torch.random.fork_rng([]):
            yield
        for module in resting:
            module.training = False
        for changed in state.with_other_values():
            raise Refusal(
                f"The model's {name} changes {changed}, {_IN_JAVA}. If one call is enough, call "
                "model.train() in your function."
            )
    finally:
        state.restore()
        weights.restore()
