"""These are all the tensors of a model, each once, with the values that export found."""

from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from parity_tests.errors import CouldNotRun
from python_ref._digest import digest

_PYTHON = torch._C.DispatchKey.Python
_ALIGNMENT = 64  # in bytes, of all that libtorch allocates
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(eq=False)
class Weight:
    index: int
    name: str
    role: str  # parameter, frozen, buffer, unsaved (a buffer that is not persistent) or constant
    tensor: Tensor
    aliases: list[str] = field(default_factory=list)
    is_written: bool = False  # by some call of the model

    def __post_init__(self) -> None:
        if nn.parameter.is_lazy(self.tensor):
            raise CouldNotRun(f"{self.name} is lazy. Call the model once before you return it.")
        require_plain(self.tensor, self.name)
        self.memory, self._requires_grad = self.tensor.data, self.tensor.requires_grad
        self.original = _as_java_loads_it(self.memory)

    @property
    def is_buffer(self) -> bool:
        return self.role in ("buffer", "unsaved")

    def restore(self) -> bool:
        """Tells whether it had changed."""
        has_moved = not self.tensor.is_set_to(self.memory)
        if has_moved or self.tensor.requires_grad != self._requires_grad:
            self.tensor.detach_().data, has_moved = self.memory, True
            self.tensor.requires_grad_(self._requires_grad)
        if has_changed := self.differs_from(self.memory):
            self.memory.copy_(self.original)
        return has_moved or has_changed

    def differs_from(self, tensor: Tensor) -> bool:
        return not torch.equal(_bits(tensor), _bits(self.original))

    def for_a_trial(self) -> Tensor:
        """Returns its present values as Java would have them, and copies only what will change."""
        values = _as_java_loads_it(self.tensor) if self.is_written else self.original.detach()
        return values.requires_grad_(self.role == "parameter")

    def described(self) -> dict[str, Any]:
        strides = None if _has_usual_strides(self.original) else self.original.stride()
        layout = {"strides": strides, "offset": _offset_of(self.original) or None}
        return {"name": self.name, "role": self.role, "aliases": self.aliases, **layout}


class Weights:
    def __init__(self, model: nn.Module) -> None:
        self._model, self.all = model, list[Weight]()
        self._by_tensor: dict[int, Weight] = {}
        self._literals: dict[str, int] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._add(name, "parameter" if parameter.requires_grad else "frozen", parameter)
        for name, buffer in model.named_buffers(remove_duplicate=False):
            owner, key = self._place_of(name)
            is_saved = key not in owner._non_persistent_buffers_set
            self._add(name, "buffer" if is_saved else "unsaved", buffer)

    def find(self, tensor: Tensor) -> Weight | None:
        return self._by_tensor.get(id(tensor))

    def is_parameter(self, tensor: Tensor) -> bool:
        return (weight := self.find(tensor)) is not None and weight.role in ("parameter", "frozen")

    def add_constant(self, tensor: Tensor) -> Weight:
        return self.find(tensor) or self._add(f"constant {len(self.all)}", "constant", tensor)

    def add_literal(self, tensor: Tensor) -> int:
        """Takes a tensor that is made anew in each call, and returns the index of its values."""
        key = f"{tensor.dtype} {tensor.shape} {tensor.stride()} {tensor.sum()} {digest(tensor)}"
        if key not in self._literals:
            self._literals[key] = self.add_constant(tensor.detach().clone()).index
        return self._literals[key]

    def under(self, tensor: Tensor) -> Weight | None:
        """Returns one that the tensor shares memory with."""
        return next((weight for weight in self.all if _share_memory(weight.memory, tensor)), None)

    def take_back_replaced(self) -> list[tuple[Weight, Tensor]]:
        """A call may put a new tensor in a buffer's place. This returns those, and undoes it."""
        now: dict[str, Tensor] = dict(self._model.named_parameters(remove_duplicate=False))
        now |= dict(self._model.named_buffers(remove_duplicate=False))
        replaced = []
        for weight in (weight for weight in self.all if weight.role != "constant"):
            for name in (weight.name, *weight.aliases):
                if (new := now.pop(name, None)) is not weight.tensor:
                    owner, key = self._place_of(name)
                    setattr(owner, key, weight.tensor)
                    replaced.append((weight, _fitting(weight, new)))
        for name in now:
            raise CouldNotRun(f"A call creates {name}. Call the model once before you return it.")
        return replaced

    def restore(self) -> list[Weight]:
        """Returns those that had changed."""
        return [weight for weight in self.all if weight.restore()]

    def _place_of(self, name: str) -> tuple[nn.Module, str]:
        owner, _, key = name.rpartition(".")
        return self._model.get_submodule(owner), key

    def _add(self, name: str, role: str, tensor: Tensor) -> Weight:
        if weight := self.find(tensor):
            weight.aliases.append(name)
        else:
            weight = self._by_tensor[id(tensor)] = Weight(len(self.all), name, role, tensor)
            self.all.append(weight)
        return weight


def require_plain(tensor: Tensor, name: str) -> None:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    if not tensor.is_cpu or not is_dense or torch._C._dispatch_keys(tensor).has(_PYTHON):
        raise CouldNotRun(
            f"{name} is not a plain, dense tensor on the CPU. Only those are exported."
        )
    if tensor.itemsize not in _INTEGERS:
        raise CouldNotRun(f"{name} is of {tensor.dtype}, which a file cannot hold. Convert it.")


def require_apart(weights: list[Weight]) -> None:
    """Java gives each weight memory of its own, so a change to one would not reach the other."""
    for weight in (it for it in weights if it.role == "parameter" or it.is_written):
        for other in weights:
            if other is not weight and _share_memory(weight.memory, other.memory):
                raise CouldNotRun(
                    f"{weight.name} and {other.name} are two tensors in the same memory. Tie them "
                    "by assigning the same Parameter to both, or take the view inside forward."
                )


def _as_java_loads_it(tensor: Tensor) -> Tensor:
    """Returns a copy. It keeps the strides and the alignment, since both choose kernels."""
    if 0 in tensor.stride():
        return tensor.detach().clone(memory_format=torch.contiguous_format)
    layout = (tensor.shape, tensor.stride(), offset := _offset_of(tensor))
    room = 1 + sum((size - 1) * stride for size, stride in zip(*layout[:2], strict=True) if size)
    memory = torch.empty(offset + room, dtype=tensor.dtype)
    return memory.as_strided(*layout).copy_(tensor.data).detach()


def _offset_of(tensor: Tensor) -> int:
    """from_pretrained leaves weights in a mapped file, where BLAS sums them in another order."""
    return tensor.data_ptr() % _ALIGNMENT // tensor.itemsize


def _has_usual_strides(tensor: Tensor) -> bool:
    return tensor.stride() == torch.empty(tensor.shape, device="meta").stride()


def _fitting(weight: Weight, new: Tensor | None) -> Tensor:
    if not weight.is_buffer or weight.aliases or new is None:
        raise CouldNotRun(f"A call replaces {weight.name}. Change its values in place instead.")
    if (new.dtype, new.dim()) != (weight.original.dtype, weight.original.dim()):
        raise CouldNotRun(
            f"A call gives the buffer {weight.name} another dtype or rank ({new.dtype}, "
            f"{new.dim()}). Convert the new value, or register the buffer in that form."
        )
    return new


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().view(_INTEGERS[tensor.itemsize])


def _share_memory(one: Tensor, other: Tensor) -> bool:
    first, second = one.untyped_storage(), other.untyped_storage()
    gap = second.data_ptr() - first.data_ptr()
    is_near = -second.nbytes() < gap < first.nbytes()
    return is_near and numpy.shares_memory(_bits(one).numpy(), _bits(other).numpy())
