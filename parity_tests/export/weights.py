"""These are all the tensors of a model, each once, in the order of a script's `w`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from parity_tests.errors import CouldNotRun


@dataclass(eq=False)
class Weight:
    name: str
    role: str  # parameter, frozen, buffer, unsaved (a buffer that is not persistent) or constant
    tensor: Tensor
    aliases: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.tensor.is_cpu or self.tensor.layout != torch.strided:
            raise CouldNotRun(
                f"{self.name} is not a dense tensor on the CPU. Only those are exported."
            )
        self.original = self.tensor.detach().clone()

    def described(self) -> dict[str, Any]:
        strides = None if self.original.is_contiguous() else self.original.stride()
        return {"name": self.name, "role": self.role, "aliases": self.aliases, "strides": strides}


class Weights:
    def __init__(self, model: nn.Module) -> None:
        self._model, saved = model, model.state_dict(keep_vars=True)
        self.all: list[Weight] = []
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._add(name, "parameter" if parameter.requires_grad else "frozen", parameter)
        for name, buffer in model.named_buffers(remove_duplicate=False):
            self._add(name, "buffer" if name in saved else "unsaved", buffer)

    def index_of(self, name: str) -> int:
        return next(i for i, w in enumerate(self.all) if name in (w.name, *w.aliases))

    def add_constant(self, tensor: Tensor) -> int:
        """Returns its index."""
        return self.all.index(self._add(f"constant {len(self.all)}", "constant", tensor))

    def present(self) -> Iterator[Tensor]:
        """A forward pass may have put new buffers in the place of the old."""
        for weight in self.all:
            is_buffer = weight.role in ("buffer", "unsaved")
            yield self._model.get_buffer(weight.name) if is_buffer else weight.tensor

    def restore(self) -> None:
        for weight in self.all:
            weight.tensor.detach().copy_(weight.original)
            if weight.role in ("buffer", "unsaved"):
                owner, _, name = weight.name.rpartition(".")
                setattr(self._model.get_submodule(owner), name, weight.tensor)

    def _add(self, name: str, role: str, tensor: Tensor) -> Weight:
        weight = next((weight for weight in self.all if weight.tensor is tensor), None)
        if weight is None:
            self.all.append(weight := Weight(name, role, tensor))
        elif role != "constant":
            weight.aliases.append(name)
        return weight
