"""A checkpoint describes its run in JSON that both languages read. Run.java has the same."""

import math
from typing import Any

import msgspec
import numpy
import torch

# It stands for an option that JSON cannot hold. The value is among Python's extras.
IN_EXTRAS = {"python": True}


class Group(msgspec.Struct):
    parameters: list[str | None] | None = None  # null for one that is not the model's
    options: dict[str, Any] = {}


class Optimizer(msgspec.Struct):
    kind: str | None = None
    groups: list[Group] = []


class Description(msgspec.Struct):
    """Whatever is None is not known, as in a file that was converted or is of version 1."""

    optimizers: list[Optimizer] = []
    schedulers: list[str] | None = None
    ranks: int | None = None
    only_rank: int | None = None  # if the file has the random state of this one alone
    python_is_outdated: bool = False  # Java has trained on, and has only kept Python's extras


def class_name(part: object) -> str:
    """Only torch's classes have their package in it, since a user's may move to another module."""
    kind = type(part)
    return f"torch.optim.{kind.__name__}" if kind.__module__.startswith("torch.") else kind.__name__


def encoded(option: Any) -> Any:
    if isinstance(option, numpy.generic):
        option = option.item()
    if type(option) in (tuple, list):
        items = list(map(encoded, option))
        return IN_EXTRAS if IN_EXTRAS in items else items
    if torch.is_tensor(option) and not option.dim() and not option.requires_grad:
        dtype, value = str(option.dtype).removeprefix("torch."), encoded(option.item())
        return IN_EXTRAS if value == IN_EXTRAS else {"dtype": dtype, "value": value}
    is_finite_float = type(option) is float and math.isfinite(option)
    return option if is_finite_float or type(option) in (bool, int, str, type(None)) else IN_EXTRAS


def decoded(option: Any, present: Any) -> Any:
    """The option that the optimizer has now tells a tuple from a list, and gives the device."""
    if isinstance(option, list):
        items = [decoded(item, None) for item in option]
        return tuple(items) if isinstance(present, tuple) else items
    if isinstance(option, dict):
        device = present.device if torch.is_tensor(present) else None
        return torch.tensor(option["value"], dtype=getattr(torch, option["dtype"]), device=device)
    return option
