"""This knows what each tensor's values come from, which tells whether a check can keep holding."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

# It has DATA, or else CHANCE and the indices of weights that are not trained. Sizes have none.
Origin = frozenset[int | str]

DATA: Origin = frozenset({"the inputs or the trained weights"})
CHANCE: Origin = frozenset({"torch's random numbers"})
NONE: Origin = frozenset()


def joined(origins: Iterable[Origin]) -> Origin:
    union = NONE.union(*origins)
    return DATA if union >= DATA else union


def varies(origin: Origin) -> bool:
    return not origin.isdisjoint(DATA | CHANCE)


class Origins:
    """They belong to the memory, so that a write through a view counts. They outlast a call."""

    def __init__(self) -> None:
        self._of_storage = WeakKeyDictionary[object, Origin]()

    def of(self, tensor: Tensor) -> Origin:
        if tensor.layout != torch.strided:
            return DATA
        return self._of_storage.get(tensor.untyped_storage(), NONE)

    def forget(self, tensor: Tensor) -> None:
        self._of_storage.pop(tensor.untyped_storage(), None)

    def add(self, tensor: Tensor, origin: Origin) -> None:
        if tensor.layout == torch.strided:
            self._of_storage[tensor.untyped_storage()] = joined([self.of(tensor), origin])


def of_result(operator: Any, args: list[Any], origins: list[Origin]) -> Origin:
    """Takes the origin of each argument."""
    name = operator.overloadpacket.__name__
    if name.endswith("_like") or name.startswith("new_"):
        origins = origins[1:]
    elif name.endswith("_as") or operator is torch.ops.aten.to.other:
        origins = origins[:1]
    origin = joined(origins)
    if name in ("lt", "gt", "le", "ge") and origin == CHANCE and _is_certain(args[1]):
        return NONE
    return (
        joined([origin, CHANCE]) if torch.Tag.nondeterministic_seeded in operator.tags else origin
    )


def _is_certain(probability: object) -> bool:
    """Many models draw for LayerDrop even where its probability is 0."""
    return type(probability) in (int, float) and probability in (0, 1)
