"""These stand for the numbers that Python reads from tensors.

Arithmetic on them is recorded. They are no subclasses of int and float, since the interpreter would
then read them unseen. So each other use goes through a method here, which pins the value.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy
import torch

from parity_tests.export.capture.origins import Origin
from parity_tests.export.nodes import ARITHMETIC

_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_LONGEST_WORDS = 80


class Recording(Protocol):
    def compute(self, op: str, operands: list[Any], words: str) -> Any: ...
    def pin(self, number: "Number") -> Any: ...
    def lend(self, number: "Number") -> int: ...


@dataclass(eq=False)
class Number:
    """It is also the node inside a SymInt, so libtorch calls its methods."""

    value: Any
    reference: dict[str, int]
    words: str
    origin: Origin
    recording: Recording

    def is_int(self) -> bool:
        return isinstance(self.value, int)

    def is_float(self) -> bool:
        return isinstance(self.value, float)

    def is_bool(self) -> bool:
        return False

    is_nested_int = is_bool

    def maybe_as_int(self) -> None:
        return None

    def guard_int(self, file: str, line: int) -> Any:
        is_argument = "python_arg_parser" in file
        return self.recording.lend(self) if is_argument else self.recording.pin(self)

    def guard_float(self, file: str, line: int) -> Any:
        return self.recording.pin(self)

    def str(self) -> "str":
        return repr(self.value)

    _graph_repr = str


def for_python(number: Number) -> Any:
    """Python can do nothing with a boolean but decide on it, so that is pinned at once."""
    if type(number.value) is int:
        return _Int(number)
    return _Float(number) if number.is_float() else number.recording.pin(number)


def number_in(value: object) -> Number | None:
    node = value.node if isinstance(value, torch.SymInt | torch.SymFloat) else None
    return node if isinstance(node, Number) else None


def plain(value: Any) -> Any:
    """Returns the present value, and pins nothing."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return number.value if (number := number_in(value)) else value


def _pinned(value: Any) -> Any:
    return number.recording.pin(number) if (number := number_in(value)) else value


def _on_the_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(_pinned(self), *args, **kwargs)


class _Text(str):
    """This is an integer as text. It is mostly for a message, which must not pin a size.

    As a key it does pin it. Inside a longer text it cannot, so its brackets make that key fail.
    """

    whole: Any

    def __hash__(self) -> int:
        return hash(str(_pinned(self.whole)))

    def __eq__(self, other: object) -> bool:
        return other == str(_pinned(self.whole))

    def __ne__(self, other: object) -> bool:
        return not self == other


class _Followed:
    def __init__(self, node: Number) -> None:
        self.node = node

    __int__ = _on_the_value(int)
    __float__ = _on_the_value(float)
    __complex__ = _on_the_value(complex)
    __round__ = _on_the_value(round)
    __array__ = _on_the_value(numpy.array)
    __hash__ = _on_the_value(hash)

    def __bool__(self: Any) -> bool:
        return bool(self != 0)

    def __pos__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self

    __copy__ = __pos__

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __sym_max__(self: Any, other: Any) -> Any:
        return max(self, other)

    def __sym_min__(self: Any, other: Any) -> Any:
        return min(self, other)

    def __sym_float__(self: Any) -> Any:
        return self * 1.0

    def __sym_int__(self: Any) -> Any:
        return math.trunc(self)

    def __getattr__(self, name: str) -> Any:
        getattr(self.node.value, name)  # so that a search for what it lacks pins nothing
        return getattr(_pinned(self), name)


def _recorded(op: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: _Followed, *others: Any) -> Any:
        others = tuple(it.item() if isinstance(it, numpy.number) else it for it in others)
        if not all(isinstance(plain(other), int | float) for other in others):
            return NotImplemented
        operands = [*others, self] if is_reflected else [self, *others]
        texts = [it.words if (it := number_in(operand)) else repr(operand) for operand in operands]
        words = f"({f' {_SIGNS[op]} '.join(texts)})" if others else f"{op}({texts[0]})"
        is_short = len(words) <= _LONGEST_WORDS
        return self.node.recording.compute(op, operands, words if is_short else "a computed number")

    return method


for _op in ARITHMETIC:
    setattr(_Followed, f"__{_op}__", _recorded(_op))
    if hasattr(int, f"__r{_op}__") and _op in _SIGNS:
        setattr(_Followed, f"__r{_op}__", _recorded(_op, is_reflected=True))


class _Int(_Followed, torch.SymInt):
    __class__ = property(lambda self: int)
    __index__ = _on_the_value(int)

    def __repr__(self) -> str:
        text = _Text(f"<{self.node.value}>")
        text.whole = self
        return text

    def __format__(self, specification: str) -> str:
        return format(_pinned(self), specification) if specification else self.__repr__()


class _Float(_Followed, torch.SymFloat):
    __class__ = property(lambda self: float)
    is_integer = _on_the_value(float.is_integer)

    def __repr__(self) -> str:
        return f"<{self.node.value}>"

    def __format__(self, specification: str) -> str:
        return f"<{self.node.value:{specification}}>"
