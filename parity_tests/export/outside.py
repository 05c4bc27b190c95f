"""This refuses what acts on a model between its calls, since only the calls are exported."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn
from torch.nn.modules import module as of_modules
from torch.optim import optimizer as of_optimizers

from parity_tests.errors import CouldNotRun
from parity_tests.export.capture.python_state import State
from parity_tests.export.weights import Weights

_SCHEDULED_STEPS = 2**15


def require_no_hooks(model: nn.Module, optimizer: Any) -> None:
    """Hooks on the forward pass are part of a call, and so are exported."""
    for owner, hooks in _hooks(model, optimizer):
        if hooks:
            raise CouldNotRun(f"{owner}, which Java cannot run. Do its work in your loop instead.")


def require_unmoved(mover: str, state: State, weights: Weights) -> None:
    moved = [*state.restore(), *(weight.name for weight in weights.restore())]
    if moved:
        raise CouldNotRun(
            f"{mover} changes {moved[0]}, and the graph would keep its first value. Pass that "
            "in as a tensor of each batch."
        )


def require_only_rates_scheduled(scheduler: Any, state: State, weights: Weights) -> None:
    """This uses up the scheduler."""
    for step in range(1, _SCHEDULED_STEPS + 1):
        has_ended = True
        with suppress(Exception):
            scheduler.step()
            has_ended = False
        if has_ended or step in (1, 7, 101, 1009, _SCHEDULED_STEPS):  # a value may go in a cycle
            require_unmoved("The scheduler", state, weights)
        if has_ended:
            return


def _hooks(model: nn.Module, optimizer: Any) -> Iterator[tuple[str, object]]:
    for name, parameter in model.named_parameters():
        hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
        yield f"{name} has a gradient hook", hooks
    for name, module in model.named_modules():
        hooks = module._backward_hooks or module._backward_pre_hooks
        yield f"{name or 'The model'} has a backward hook", hooks
    hooks = of_modules._global_backward_hooks or of_modules._global_backward_pre_hooks
    yield "All modules have a backward hook", hooks
    for moment in ("pre", "post"):
        yield (
            "The optimizer has a hook",
            getattr(optimizer, f"_optimizer_step_{moment}_hooks", None),
        )
        hooks = getattr(of_optimizers, f"_global_optimizer_{moment}_hooks")
        yield "All optimizers have a hook", hooks
