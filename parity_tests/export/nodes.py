"""These are the nodes of a graph, in the form that docs/formats.md gives them."""

import operator
from collections.abc import Callable, Iterator
from functools import cache
from math import ceil, floor, trunc
from typing import Any

import torch

from parity_tests.processes.java_build import source_root

Node = dict[str, Any]

_ALLOWED = "java/training/src/main/resources/ampparity/training/operators.txt"
_ENUMS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
_OF_PYTHON = (
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "abs", "and", "or", "xor",
    "lshift", "rshift", "eq", "ne", "lt", "le", "gt", "ge",
)  # fmt: skip

ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, f"__{name}__") for name in _OF_PYTHON},
    **{function.__name__: function for function in (floor, ceil, trunc)},
}
FACTS: dict[str, Callable[..., Any]] = {
    "size": lambda tensor, dimension: tensor.size(dimension),
    "stride": lambda tensor, dimension: tensor.stride(dimension),
    "rank": lambda tensor: tensor.dim(),
    "numel": lambda tensor: tensor.numel(),
    "address": lambda tensor: tensor.data_ptr(),
    "requires_grad": lambda tensor: tensor.requires_grad,
    "is_contiguous": lambda tensor, order: tensor.is_contiguous(memory_format=order),
    "length": lambda tensors: len(tensors),
}


def sliced(tensor: torch.Tensor, dimension: int, start: int, stop: int, step: int) -> torch.Tensor:
    """Python's indexing leaves out a slice that takes everything, and so does its backward pass."""
    if start == 0 and step == 1 and stop >= tensor.size(dimension):
        return tensor
    result: torch.Tensor = torch.ops.aten.slice(tensor, dimension, start, stop, step)
    return result


@cache
def allowed_operators() -> frozenset[str]:
    """Returns those that Java runs, by its own list."""
    lines = (source_root() / _ALLOWED).read_text().splitlines()
    return frozenset(f"aten::{name}" for line in lines for name in line.partition("#")[0].split())


def name_of(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def encoded(constant: object) -> Any:
    """Raises TypeError for what a graph cannot hold."""
    match constant:
        case None | bool() | int() | str():
            return constant
        case float():
            return {"float": constant.hex()}
        case complex():
            return {"complex": [constant.real.hex(), constant.imag.hex()]}
        case torch.device(type="cpu"):
            return {"device": "model"}
    for kind, of_torch in _ENUMS.items():
        if isinstance(constant, of_torch):
            return {kind: name_of(constant)}
    raise TypeError(constant)


def decoded(constant: Any) -> Any:
    match constant:
        case {"float": text}:
            return float.fromhex(text)
        case {"complex": parts}:
            return complex(*map(float.fromhex, parts))
        case {"device": _}:
            return torch.device("cpu")
        case dict():
            return getattr(torch, *constant.values())
    return constant


def every_node(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for case in node.get("cases", ()):
            yield from every_node(case["nodes"])


def references(args: list[Any], kind: str) -> Iterator[int]:
    """Yields the number of each "value", or of each "weight"."""
    for arg in args:
        if isinstance(arg, list):
            yield from references(arg, kind)
        elif isinstance(arg, dict) and kind in arg:
            yield arg[kind]
