"""This keeps track of the modules of one run, which name its weights and hold its buffers."""

from collections.abc import Iterator
from weakref import WeakValueDictionary

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils._pytree import tree_leaves

from parity_tests.loop.inside.weights import Weights, is_finite, plain

_COMPILED = "_orig_mod."  # torch.compile puts this before every name
_Buffer = tuple[int, str]  # its module's id and its name, which stay if forward replaces it


class Modules:
    def __init__(self) -> None:
        self.returned: list[Module] = []
        self.is_going_forward = False
        self._called: dict[int, Module] = {}
        # A module such as Lightning's holds the model, but is never called itself.
        self._holders: WeakValueDictionary[int, Module] = WeakValueDictionary()
        self._is_finite: dict[_Buffer, bool] = {}
        self._spoilt_at: dict[_Buffer, int] = {}
        register_module_module_registration_hook(self._register)

    def add(self, module: Module) -> None:
        if id(module) not in self._called:
            self._called[id(module)] = module
            for key, buffer in _buffers(module):
                if plain(buffer).numel():  # an empty one stands in for what forward will make
                    self._is_finite.setdefault(key, is_finite(buffer))

    def add_returned(self, returned: object) -> None:
        self.returned = [leaf for leaf in tree_leaves(returned) if isinstance(leaf, Module)]

    def look_at_buffers(self, step: int, *, is_going_forward: bool) -> None:
        """Looks when forward passes begin or end, since only what they spoil counts.

        A statistic of the gradients may well hold an inf.
        """
        if is_going_forward == self.is_going_forward:
            return
        self.is_going_forward = is_going_forward
        for module in self._called.values():
            for key, buffer in _buffers(module):
                # A mask is infinite on purpose. So only NaN counts in one that is new.
                was_finite = self._is_finite.get(key) or (
                    key not in self._is_finite and bool(plain(buffer).isnan().any())
                )
                if finite := is_finite(buffer):
                    self._spoilt_at.pop(key, None)
                elif was_finite and not is_going_forward:
                    self._spoilt_at.setdefault(key, step)
                if plain(buffer).numel():
                    self._is_finite[key] = finite

    def spoilt_buffers(self) -> list[tuple[int, str]]:
        paths = self.paths() if self._spoilt_at else {}
        return [
            (step, f"{paths.get(module, '')}.{name}".lstrip("."))
            for (module, name), step in self._spoilt_at.items()
        ]

    def paths(self) -> dict[int, str]:
        """Returns the path of each module in its model, by its id."""
        return {
            id(module): f"{prefix}{path}.".replace(_COMPILED, "").rstrip(".")
            for prefix, model in self._models()
            for path, module in model.named_modules()
        }

    def names(self, weights: Weights) -> dict[int, str]:
        named = {
            id(parameter): prefix + name
            for prefix, model in self._models()
            for name, parameter in model.named_parameters()
        }
        return {
            number: named.get(id(tensor), f"weight {number + 1}").replace(_COMPILED, "")
            for number, tensor in enumerate(weights.tensors)
        }

    def _register(self, holder: Module, name: str, module: Module) -> None:
        self._holders[id(holder)] = holder

    def _models(self) -> Iterator[tuple[str, Module]]:
        """Yields each with its prefix. Those that the loop has returned come last, and so win."""
        for models in (self._roots(), self.returned):
            for number, model in enumerate(models, 1):
                yield f"{type(model).__name__}#{number}." if models[1:] else "", model

    def _roots(self) -> list[Module]:
        holders = {
            key: holder
            for key, holder in self._holders.items()
            if any(id(part) in self._called for part in holder.modules())
        }
        used = self._called | holders
        inner = {id(p) for module in used.values() for p in module.modules() if p is not module}
        return [module for key, module in used.items() if key not in inner and _has_state(module)]


def _has_state(module: Module) -> bool:
    return any(True for tensors in (module.parameters(), module.buffers()) for _ in tensors)


def _buffers(module: Module) -> Iterator[tuple[_Buffer, torch.Tensor]]:
    for name, buffer in module.named_buffers(recurse=False):
        yield (id(module), name), buffer
