"""This records one step in detail: each operator of the model, and each gradient between them.

Java's Detail records the same, and parity_tests/traces/operators.py compares the two.
"""

import json
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from python_ref._digest import summary
from python_ref._operators import Places, watching

_MOST_BYTES = 2**25  # half of what a line may take


class Detail:
    """It watches from now until it is closed, whenever a module of the model runs with gradients.

    It keeps no tensor alive, and its hooks only read.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules, self._places = {id(module) for module in model.modules()}, Places(model)
        self._is_compiled = any(map(_is_compiled, model.modules()))
        self._tensors: list[dict[str, Any] | None] = []
        self._gradients: dict[int, list[dict[str, Any] | None]] = {}
        self._functions: dict[int, str] = {}  # the custom ones, by their results
        self._operators: list[dict[str, Any]] = []
        self._numbers: Any = WeakIdKeyDictionary()  # of each tensor: its number, and its version
        self._thread, self._depth = threading.get_ident(), 0
        self._hooks, self._watch = ExitStack(), ExitStack()
        if not self._is_compiled:
            # With hooks of their own, some of torch's modules would take another path.
            self._hooks.enter_context(register_module_forward_pre_hook(self._enter))
            self._hooks.enter_context(register_module_forward_hook(self._leave, always_call=True))

    def close(self) -> dict[str, Any]:
        """Removes every hook, and returns the field `detail` of the step."""
        self._watch.close()
        self._hooks.close()
        found = {
            "tensors": self._tensors,
            "gradients": {number: taken for number, taken in self._gradients.items() if taken},
            "functions": self._functions,
            "operators": self._operators,
        }
        if self._is_compiled:
            return {"missing": "its model is compiled"}
        if not self._operators:
            return {
                "missing": "its model did not run eagerly with gradients in the recorder's thread"
            }
        if len(json.dumps(found)) > _MOST_BYTES:
            return {"missing": "the step has too many operators"}
        return found

    def _is_ours(self, module: nn.Module) -> bool:
        if torch.compiler.is_compiling() or _is_in_backward():
            return False
        return id(module) in self._modules and threading.get_ident() == self._thread

    def _enter(self, module: nn.Module, inputs: object) -> None:
        if self._is_ours(module):
            if not self._depth and torch.is_grad_enabled():
                self._watch.enter_context(watching(self._call))
            self._depth += 1

    def _leave(self, module: nn.Module, inputs: object, output: object) -> None:
        if self._is_ours(module) and self._depth:
            self._depth -= 1
            if not self._depth:
                self._watch.close()

    def _call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_in_backward():
            return operator(*args, **kwargs)
        arguments = [self._number(tensor) for tensor in _tensors_in([*args, *kwargs.values()])]
        returned = operator(*args, **kwargs)
        results = [self._number(tensor) for tensor in _tensors_in(returned)]
        if results := [number for number in results if number not in arguments]:
            self._operators.append(
                {"name": operator.name(), **self._places.here()._asdict()}
                | {"arguments": arguments, "results": results}
            )
        return returned

    def _number(self, tensor: Tensor) -> int:
        """A tensor that has been changed in place counts as another."""
        version = 0 if tensor.is_inference() else tensor._version
        number, known_version = self._numbers.get(tensor, (0, None))
        if version != known_version:
            number = len(self._tensors)
            self._numbers[tensor] = number, version
            self._tensors.append(_summary_if_any(tensor))
        # The result of a custom autograd function needs a gradient only after it has been made.
        if _may_get_a_gradient(tensor) and number not in self._gradients:
            self._gradients[number] = []
            self._hooks.enter_context(tensor.register_hook(partial(self._take_gradient, number)))
            if isinstance(node := tensor.grad_fn, BackwardCFunction):
                self._functions[number] = node.name()
        return int(number)

    def _take_gradient(self, number: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._gradients[number].append(_summary_if_any(gradient))


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _may_get_a_gradient(tensor: Tensor) -> bool:
    """Gradients are off inside a custom function, and a view that is made there only seems to."""
    return tensor.requires_grad and (torch.is_grad_enabled() or not tensor._is_view())


def _summary_if_any(tensor: Tensor) -> dict[str, Any] | None:
    try:
        return summary(tensor)
    except (RuntimeError, TypeError):  # such as a nested tensor, which must not stop the run
        return None


def _is_in_backward() -> bool:
    """Gradient checkpointing calls modules again there."""
    return torch._C._current_graph_task_id() != -1


def _is_compiled(module: nn.Module) -> bool:
    """Watching would make it compile anew, perhaps to other kernels."""
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
