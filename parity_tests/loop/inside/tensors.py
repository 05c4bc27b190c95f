"""This keeps track of the weights, optimizer state and buffers of one run."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from parity_tests.loop.recording import Slot


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Returns its values, whether it is sparse, sharded or not made yet."""
    if is_lazy(tensor) or tensor.is_meta:
        return torch.empty(0)
    tensor = tensor.detach()
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).to_dense()


def digest(value: object) -> bytes:
    if not isinstance(value, torch.Tensor):
        return repr(value).encode() if isinstance(value, int | float) else b""
    data = plain(value).cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    return hashlib.sha256(data).digest()


def is_finite(tensor: torch.Tensor) -> bool:
    return bool(plain(tensor).isfinite().all())


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def graph_of(outputs: Iterable[torch.Tensor]) -> Iterator[Any]:
    """Yields every node that backward would pass."""
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += (following for following, _ in node.next_functions)


class Weights:
    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}
        self._optimizers: dict[int, Any] = {}

    def is_weight(self, leaf: torch.Tensor) -> bool:
        """An input may need a gradient too."""
        return isinstance(leaf, torch.nn.Parameter) or id(leaf) in self._numbers

    def add(self, tensors: Iterable[torch.Tensor]) -> frozenset[int]:
        return frozenset(map(self._number, tensors))

    def add_optimizer(self, optimizer: Any) -> frozenset[int]:
        self._optimizers[id(optimizer)] = optimizer
        return self.add(parameters_of(optimizer))

    def digests(self) -> dict[int, bytes]:
        return dict(enumerate(map(digest, self.tensors)))

    def have_gradients(self, weights: Iterable[int]) -> bool:
        gradients = (self.tensors[weight].grad for weight in weights)
        return any(plain(gradient).any() for gradient in gradients if gradient is not None)

    def non_finite(self) -> list[int]:
        return [number for number, tensor in enumerate(self.tensors) if not is_finite(tensor)]

    def with_state(self) -> dict[tuple[int, Slot], list[bytes]]:
        """Two optimizers may have state of one name for one weight, so the key says whose."""
        found = {(0, (number, "")): [value] for number, value in self.digests().items()}
        for owner, optimizer in self._optimizers.items():
            for parameter in parameters_of(optimizer):
                state = getattr(optimizer, "state", {}).get(parameter, {})
                for key, value in state.items():
                    tensor = self._number(parameter), str(key)
                    found[owner, tensor] = [digest(leaf) for leaf in tree_leaves(value)]
        return found

    def rates(self) -> list[list[bytes]]:
        groups = (optimizer.param_groups for optimizer in self._optimizers.values())
        return [[digest(group.get("lr")) for group in each] for each in groups]

    def _number(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._numbers[id(tensor)]


class Modules:
    """It keeps those that were called, since a loop that is stopped returns no model."""

    def __init__(self) -> None:
        self._called: dict[int, Module] = {}
        self._was_finite: dict[tuple[int, str], bool] = {}
        self._spoilt_at: dict[tuple[int, str], int] = {}

    def add(self, module: Module) -> None:
        if id(module) not in self._called:
            self._called[id(module)] = module
            for key, _, buffer in _buffers(module):
                if plain(buffer).numel():  # an empty one stands in for what forward will make
                    self._was_finite.setdefault(key, is_finite(buffer))

    def look_at_buffers(self, step: int) -> None:
        for module in self._called.values():
            for name, buffer in module.named_buffers(recurse=False):
                if is_finite(buffer):
                    self._spoilt_at.pop((id(module), name), None)
                else:
                    self._spoilt_at.setdefault((id(module), name), step)

    def spoilt_buffers(self, returned: object, last_step: int) -> list[tuple[int, str]]:
        """A mask is infinite on purpose. So only NaN counts in one that was never seen finite."""
        return [
            (self._spoilt_at.get(key, last_step), prefix + name)
            for prefix, model in _prefixed(_models(returned) or self._roots())
            for key, name, buffer in _buffers(model)
            if self._was_finite.get(key, bool(plain(buffer).isnan().any()))
            and not is_finite(buffer)
        ]

    def names(self, returned: object, weights: Weights) -> dict[int, str]:
        named = {
            id(parameter): prefix + name
            for models in (self._roots(), _models(returned))
            for prefix, model in _prefixed(models)
            for name, parameter in model.named_parameters()
        }
        return {
            number: named.get(id(tensor), f"weight {number + 1}")
            for number, tensor in enumerate(weights.tensors)
        }

    def _roots(self) -> list[Module]:
        called = self._called.values()
        inner = {id(part) for module in called for part in module.modules() if part is not module}
        return [module for module in called if id(module) not in inner and module.state_dict()]


def _models(returned: object) -> list[Module]:
    return [leaf for leaf in tree_leaves(returned) if isinstance(leaf, Module)]


def _prefixed(models: list[Module]) -> list[tuple[str, Module]]:
    if len(models) == 1:
        return [("", models[0])]
    return [(f"{type(model).__name__}#{n}.", model) for n, model in enumerate(models, 1)]


def _buffers(model: Module) -> Iterator[tuple[tuple[int, str], str, torch.Tensor]]:
    """Yields each with its name, and with a key that stays if forward replaces the tensor."""
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            yield (id(module), name), f"{path}.{name}".lstrip("."), buffer
