"""A batch is a tuple of tensors, for model(*batch), or a mapping, for model(**batch)."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from parity_tests.errors import CouldNotRun
from parity_tests.export.weights import require_plain

_FORMS = "Make each a tuple of tensors, for model(*batch), or a mapping, for model(**batch)."


@dataclass(frozen=True)
class Batch:
    tensors: dict[str, Tensor]
    options: dict[str, Any] | None  # a mapping's other values; a tuple has None

    @classmethod
    def of(cls, given: object, model: nn.Module) -> Self:
        """Those of a tuple get the names of the parameters of `forward`."""
        if isinstance(given, Mapping):
            tensors = {name: it for name, it in given.items() if isinstance(it, Tensor)}
            options = {name: it for name, it in given.items() if name not in tensors}
            for name, option in options.items():
                if not isinstance(option, bool | int | float | str | None):
                    raise CouldNotRun(
                        f"A batch has a {type(option).__name__} as its {name}. Make that a tensor, "
                        'for a tokenizer with return_tensors="pt", or leave it out.'
                    )
            batch = cls(tensors, options)
        else:
            parts: Any = given if isinstance(given, tuple | list) else [given]
            if not all(isinstance(part, Tensor) for part in parts):
                kinds = ", ".join(type(part).__name__ for part in parts)
                raise CouldNotRun(f"A batch holds ({kinds}). {_FORMS}")
            names = [*positional_parameters(model)]
            names += map(str, range(len(names), len(parts)))
            batch = cls(dict(zip(names, parts, strict=False)), None)
        if not batch.tensors or not all(isinstance(name, str) for name in batch.tensors):
            raise CouldNotRun(f"A batch has no tensors, or keys that are no strings. {_FORMS}")
        for name, tensor in batch.tensors.items():
            require_plain(tensor, f"The batch's {name}")
        return batch.copy()

    def like(self, first: Self) -> Self:
        """Returns it in the order of the first batch."""
        if self.tensors.keys() != first.tensors.keys() or self.options != first.options:
            raise CouldNotRun(
                f"One batch has {first.form()}, and another {self.form()}. Give all the same "
                "keys, and make each value that varies a tensor."
            )
        return self.holding({name: self.tensors[name] for name in first.tensors})

    def form(self) -> str:
        options = (f"{name}={value!r}" for name, value in (self.options or {}).items())
        return f"({', '.join([*self.tensors, *options])})"

    def holding(self, tensors: dict[str, Tensor]) -> Self:
        return replace(self, tensors=tensors)

    def copy(self) -> Self:
        return self.holding({name: _fresh(tensor) for name, tensor in self.tensors.items()})

    def given_to(self, model: nn.Module) -> dict[str, Tensor]:
        """Returns the tensors in the result by name, with the loss first."""
        if self.options is None:
            result = model(*self.tensors.values())
        else:
            result = model(**self.tensors, **self.options)
        outputs = {".".join(path) or "output": tensor for path, tensor in _tensors_in(result, ())}
        loss = getattr(result, "loss", outputs.get("loss"))
        return ({"loss": loss} if isinstance(loss, Tensor) else {}) | outputs


def positional_parameters(model: nn.Module) -> dict[str, inspect.Parameter]:
    try:
        parameters = inspect.signature(model.forward).parameters
    except ValueError:  # it is not written in Python
        return {}
    return {name: it for name, it in parameters.items() if it.kind <= it.POSITIONAL_OR_KEYWORD}


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.detach().as_subclass(Tensor).clone(memory_format=torch.contiguous_format)


def _tensors_in(result: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    parts: Any = ()
    if isinstance(result, Tensor):
        yield path, result
    elif isinstance(result, Mapping):
        parts = result.items()
    elif isinstance(result, tuple | list):
        parts = zip(getattr(result, "_fields", range(len(result))), result, strict=True)
    elif is_dataclass(result):
        parts = ((field.name, getattr(result, field.name)) for field in fields(result))
    elif hasattr(result, "loss"):
        parts = getattr(result, "__dict__", {}).items()
    for name, part in parts:
        yield from _tensors_in(part, (*path, str(name)))
