"""These are the arguments of a libtorch operator, as data."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any, Literal

import msgspec

OperandDtype = Literal["float16", "bfloat16", "float32", "int32", "int64"]


class Operand(msgspec.Struct, frozen=True):
    """This is a tensor. Only its dtype matters, so any values that the operator takes will do."""

    shape: tuple[int, ...]
    dtype: OperandDtype = "float32"
    fill: Literal["zeros", "ones", "identity"] = "ones"
    named: bool = False  # its one dimension is named N, which is then what a string stands for


Argument = None | bool | int | float | str | Operand | tuple[int | str | Operand, ...]


def operands_in(arguments: Sequence[Argument]) -> list[Operand]:
    items = (
        item for given in arguments for item in (given if isinstance(given, tuple) else [given])
    )
    return [item for item in items if isinstance(item, Operand)]


def in_dtypes(
    arguments: Sequence[Argument], first: OperandDtype, others: OperandDtype
) -> tuple[Argument, ...]:
    """Gives the first float32 tensor one dtype, and the others another."""
    dtypes = chain([first], repeat(others))

    def cast(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(cast, argument))
        is_float = isinstance(argument, Operand) and argument.dtype == "float32"
        return msgspec.structs.replace(argument, dtype=next(dtypes)) if is_float else argument

    return tuple(map(cast, arguments))
