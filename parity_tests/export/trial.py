"""This runs a script as Java will, beside the eager model, and says where their bits part."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._fuser import optimized_execution
from torch.utils._python_dispatch import TorchDispatchMode

from parity_tests.export.function import outputs_of
from parity_tests.export.script import CODES, Outline
from parity_tests.export.weights import Weights
from python_ref._digest import digest

_DTYPES = {code: kind for kind, code in CODES.items() if isinstance(kind, torch.dtype)}
Region = Callable[[], AbstractContextManager[object]]


class Compiled:
    def __init__(self, source: str, outline: Outline) -> None:
        self._outline = outline
        self._unit = torch._C.CompilationUnit()
        # In libtorch's own compiler, `torch` is nothing but the operators.
        self._unit.define(source, {"torch": torch.ops.aten}.get)  # type: ignore[arg-type]

    def call(self, name: str, weights: list[Tensor], slots: list[Tensor]) -> Any:
        with optimized_execution(False):
            return getattr(self._unit, name)(weights, slots)

    def run(self, weights: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        # Only a ScriptList is handed over by reference.
        return self._run(self._outline, weights, torch._C.ScriptList(list(inputs)))

    def _run(self, outline: Outline, weights: list[Tensor], slots: Any) -> list[Tensor]:
        results = []
        for part in outline:
            if "function" in part:
                results = self.call(part["function"], weights, slots)
            else:
                with _flags_of(part):
                    self._run(part["body"], weights, slots)
        return results


def _flags_of(part: dict[str, Any]) -> AbstractContextManager[object]:
    if flags := part.get("autocast"):
        dtype = _DTYPES.get(flags["dtype"])
        return torch.autocast(flags["device"], dtype, flags["enabled"], flags["cache"])
    return torch.set_grad_enabled(part["gradients"])


class Trial:
    """It tries one batch. Both sides start from the present weights, and from one random state."""

    def __init__(self, model: nn.Module, weights: Weights, region: Region, batch: list[Tensor]):
        self._model, self._weights, self._region, self._batch = model, weights, region, batch
        self._random = torch.get_rng_state()
        self._start = [_copy(tensor) for tensor in weights.present()]
        model.zero_grad()
        self._expected = dict(self._results(self._eager, weights.present))

    def difference(self, compiled: Compiled) -> str | None:
        def scripted(*inputs: Tensor) -> list[Tensor]:
            return compiled.run(self._start, inputs)

        got = dict(self._results(scripted, lambda: iter(self._start)))
        differing = [
            what for what in self._expected | got if self._expected.get(what) != got.get(what)
        ]
        if not differing:
            return None
        self._start = [_copy(tensor) for tensor in self._weights.present()]
        cause = self._first_unmatched(scripted) or self._custom_backward()
        return f"{differing[0]} differs{f', from {cause} on' if cause else ''}"

    def _eager(self, *inputs: Tensor) -> list[Tensor]:
        return outputs_of(self._model(*inputs))

    def _forward(self, run: Callable[..., list[Tensor]]) -> list[Tensor]:
        torch.set_rng_state(self._random)
        inputs = [tensor.clone() for tensor in self._batch]
        with self._region():
            return run(*inputs)

    def _results(
        self, run: Callable[..., list[Tensor]], weights: Callable[[], Iterator[Tensor]]
    ) -> Iterator[tuple[str, str]]:
        outputs = self._forward(run)
        yield from ((f"output {index}", _text(tensor)) for index, tensor in enumerate(outputs))
        if self._model.training and outputs and outputs[0].requires_grad:
            outputs[0].sum().backward()
        named = list(zip((weight.name for weight in self._weights.all), weights(), strict=True))
        yield from ((name, _text(tensor)) for name, tensor in named)
        for name, tensor in reversed(named):
            if tensor.is_leaf and tensor.grad is not None:
                yield f"the gradient of {name}", _text(tensor.grad)
        yield "the random state", _text(torch.get_rng_state())

    def _first_unmatched(self, scripted: Callable[..., list[Tensor]]) -> str | None:
        """Names the first operator of the eager model whose result the script never computes."""
        with _Operators() as in_script:
            self._forward(scripted)
        with _Operators() as eager, ExitStack() as hooks:
            for name, module in self._model.named_modules():
                title = f"{name or 'the model'} ({type(module).__name__})"
                hooks.enter_context(module.register_forward_pre_hook(eager.entering(title)))
                hooks.enter_context(module.register_forward_hook(eager.leave))
            self._forward(self._eager)
        return next((at for text, at in eager.seen.items() if text not in in_script.seen), None)

    def _custom_backward(self) -> str | None:
        """Export keeps only the forward pass of a custom autograd function."""
        nodes = [tensor.grad_fn for tensor in self._forward(self._eager)[:1]]
        seen = set(nodes)
        for node in filter(None, nodes):
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                return f"the custom autograd function {node.name().removesuffix('Backward')}"
            nodes += (new := {function for function, _ in node.next_functions} - seen)
            seen |= new
        return None


class _Operators(TorchDispatchMode):
    """It notes where each floating-point result was first computed."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[str, str] = {}
        self._modules = [""]

    def entering(self, title: str) -> Callable[..., None]:
        return lambda *arguments: self._modules.append(title)

    def leave(self, *arguments: object) -> None:
        self._modules.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for tensor in outputs_of(result)[:1] if "empty" not in str(func) else ():
            if tensor.is_floating_point():
                self.seen.setdefault(_text(tensor), f"{func} in {self._modules[-1]}")
        return result


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _text(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tensor.shape} {digest(tensor)}"
