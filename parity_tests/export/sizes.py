"""An exported graph is right only for some inputs, since export may have branched on a size."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from parity_tests.export.script import CODES, SIGNATURE


class Sizes:
    def __init__(self, inputs: Sequence[Any]) -> None:
        """Takes the graph's inputs as fake tensors."""
        self._inputs = inputs
        self._places: dict[sympy.Symbol, tuple[int, int]] = {}
        self._environment: Any = None
        self.takes_one_row = False  # export assumes two or more, so only a trial can tell
        for index, dimension, size in self._sizes():
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                self._places.setdefault(size.node.expr, (index, dimension))
                self._environment = size.node.shape_env

    def __str__(self) -> str:
        return ", ".join(
            f"{_name(given.dtype)}[{', '.join(self._words(_expression(s)) for s in given.shape)}]"
            for given in self._inputs
        )

    def shortened(self, batch: Sequence[torch.Tensor], *, to_one_row: bool) -> list[torch.Tensor]:
        """Returns the batch with every free size one smaller, or with only its first row."""
        shortened = list(batch)
        for index, dimension, size in self._sizes():
            symbol, length = _expression(size), batch[index].shape[dimension]
            if to_one_row and symbol in self._of_rows():
                shortened[index] = shortened[index].narrow(dimension, 0, 1)
            elif not to_one_row and symbol in self._places and length > 2:
                shortened[index] = shortened[index].narrow(dimension, 0, length - 1)
        return [tensor.contiguous() for tensor in shortened]

    def source(self, name: str, weights: Sequence[torch.Tensor]) -> Iterator[str]:
        """Yields the lines of a function that returns why it refuses the inputs, or else ""."""
        yield f"def {name}{SIGNATURE} -> str:"
        yield from _requirement(
            f"[weight.dtype for weight in w] == {[CODES[weight.dtype] for weight in weights]}",
            "its weights keep their dtypes",
        )
        holds = (
            f"t[{index}].dtype == {CODES[given.dtype]} and t[{index}].dim() == {given.dim()}"
            for index, given in enumerate(self._inputs)
        )
        shapes = f"its inputs are {self}"
        yield from _requirement(" and ".join([f"len(t) == {len(self._inputs)}", *holds]), shapes)
        yield from (f"  {symbol} = t[{i}].size({d})" for symbol, (i, d) in self._places.items())
        same = (f"t[{i}].size({d}) == {_code(_expression(s))}" for i, d, s in self._sizes())
        yield from _requirement(" and ".join(["True", *same]), shapes)
        for symbol in self._of_rows() if self.takes_one_row else ():
            yield f"  {symbol} = 2 if {symbol} == 1 else {symbol}"
        for condition in dict.fromkeys(self._conditions()):
            yield from _requirement(_code(condition), f"{self._words(condition)}, where {shapes}")
        yield '  return ""'

    def _sizes(self) -> Iterator[tuple[int, int, Any]]:
        for index, given in enumerate(self._inputs):
            yield from ((index, dimension, size) for dimension, size in enumerate(given.shape))

    def _of_rows(self) -> list[sympy.Symbol]:
        return [symbol for symbol, (_, dimension) in self._places.items() if dimension == 0]

    def _conditions(self) -> Iterator[sympy.Basic]:
        for symbol in self._places:
            bounds = self._environment.var_to_range[symbol]
            yield sympy.Ge(symbol, max(bounds.lower, 2), evaluate=False)
            if bounds.upper < 2**62:
                yield sympy.Le(symbol, bounds.upper)
        for guard in self._environment.guards if self._places else ():
            condition = self._environment.replace(guard.expr)
            if condition.free_symbols and condition.free_symbols <= self._places.keys():
                yield condition

    def _words(self, expression: sympy.Basic) -> str:
        numbers = {str(symbol): number for number, symbol in enumerate(self._places, 1)}
        return re.sub(r"\bs\d+\b", lambda s: f"n{numbers.get(s[0], '')}", _code(expression))


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _code(expression: sympy.Basic) -> str:
    python: str = PythonPrinter().doprint(expression)
    return python.replace("math.trunc", "int").replace("math.", "torch.").replace("torch.sym_", "")


def _requirement(condition: str, words: str) -> Iterator[str]:
    yield f"  if not ({condition}):"
    yield f"    return {json.dumps(words)}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
