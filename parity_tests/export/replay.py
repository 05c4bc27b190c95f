"""This runs one path of a graph as Java does."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from parity_tests.export.nodes import ARITHMETIC, FACTS, Node, decoded, sliced


def run(nodes: list[Node], weights: list[Tensor], inputs: list[Tensor]) -> dict[str, Tensor]:
    """Raises ValueError if a check fails."""
    values: dict[int, Any] = dict(enumerate(inputs))
    regions: list[ExitStack] = []

    def argument(given: Any) -> Any:
        match given:
            case list():
                return list(map(argument, given))
            case {"value": number}:
                return values[number]
            case {"weight": index}:
                return weights[index]
        return decoded(given)

    with ExitStack() as undo:
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        for node in nodes[:-1]:
            match node["op"], argument(node["args"]):
                case "check", [value, constant]:
                    if repr(value + 0) != repr(constant + 0):
                        raise ValueError(f"it is right only if {node['why']}")
                case "enter", [_, *flags]:
                    regions.append(undo.enter_context(ExitStack()))
                    regions[-1].enter_context(torch.autocast("cpu", *flags))
                case "exit", _:
                    regions.pop().close()
                case op, args:
                    result, out = _function(op)(*args), node.get("out", [])
                    values.update(zip(out, result if len(out) > 1 else [result], strict=False))
    return dict(zip(nodes[-1]["names"], argument(nodes[-1]["args"]), strict=True))


@cache
def _function(op: str) -> Callable[..., Any]:
    if op.startswith("aten::"):
        name, _, overload = op.removeprefix("aten::").partition(".")
        return partial(_call, getattr(getattr(torch.ops.aten, name), overload or "default"))
    functions: dict[str, Callable[..., Any]] = {
        **ARITHMETIC,
        **FACTS,
        "slice": sliced,
        "get": operator.getitem,
        "gradients": torch.set_grad_enabled,
        "data": lambda tensor: tensor.data,
        "set_data": lambda tensor, value: setattr(tensor, "data", value),
        "set_requires_grad": Tensor.requires_grad_,
    }
    return functions[op]


def _call(overload: Any, *args: Any) -> Any:
    given = list(zip(overload._schema.arguments, args, strict=True))
    named = {argument.name: value for argument, value in given if argument.kwarg_only}
    return overload(*(value for argument, value in given if not argument.kwarg_only), **named)
