"""This is a step that was recorded in detail, as a graph of operators and tensors."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from parity_tests.protocol import wire
from parity_tests.traces.trace import UNREADABLE, Summary

Value = tuple[str, tuple[int, ...], str]


class Operator(msgspec.Struct, frozen=True):
    name: str
    module: str
    line: str
    arguments: tuple[int, ...]
    results: tuple[int, ...]

    @property
    def identity(self) -> tuple[str, str]:
        """It has neither a line nor the module's class, since two runs may have other code."""
        return self.name, self.module.partition(" (")[0]

    def __str__(self) -> str:
        return f"{self.name} in {self.module or 'the model'}{self.line and f', at {self.line}'}"


class _Stored(msgspec.Struct):
    tensors: list[Summary | None] = []
    gradients: dict[int, list[Summary | None]] = {}
    functions: dict[int, str] = {}
    operators: list[Operator] = []
    missing: str = ""


_read: wire.Decoder[_Stored] = wire.Decoder(_Stored)


class NoDetail(Exception):
    """Its message says why a run has none."""


class Detail:
    """Tensors go by their numbers, which rise in the order in which the run met them."""

    def __init__(self, run: str, text: msgspec.Raw) -> None:
        try:
            stored = _read(bytes(text))
        except UNREADABLE as error:
            raise NoDetail(f"The detail in {run} is damaged: {error}.") from None
        if stored.missing:
            raise NoDetail(f"{run} has no detail, since {stored.missing}.")
        self.run, self.operators, self._functions = run, stored.operators, stored.functions
        self.identities = {operator.identity for operator in self.operators}
        self.maker = {number: op for op in self.operators for number in op.results}
        self.readers: dict[int, list[Operator]] = {}
        for operator in self.operators:
            for number in dict.fromkeys(operator.arguments):
                self.readers.setdefault(number, []).append(operator)
        self.tensors = {
            number: tensor
            for number, tensor in enumerate(stored.tensors)
            if tensor and not self._is_uninitialised(number)
        }
        self.gradients = {
            number: [gradient for gradient in taken if gradient]
            for number, taken in stored.gradients.items()
            if number in self.tensors and any(taken)
        }

    def values(self, numbers: tuple[int, ...]) -> tuple[Value | None, ...]:
        return tuple(value_of(self.tensors[n]) if n in self.tensors else None for n in numbers)

    def function_of(self, operator: Operator) -> str | None:
        """Returns the custom autograd function that ends with this operator."""
        return next(filter(None, map(self._functions.get, operator.results)), None)

    def by_likeness(self) -> Iterator[tuple[object, int]]:
        """Yields each tensor with a key that its counterpart has in another run."""
        seen: Counter[object] = Counter()
        for number, tensor in self.tensors.items():
            maker = self.maker.get(number)
            likeness = value_of(tensor), maker and maker.identity
            seen[likeness] += 1
            yield (likeness, seen[likeness]), number

    def _is_uninitialised(self, number: int) -> bool:
        return number in self.maker and "empty" in self.maker[number].name


def value_of(tensor: Summary) -> Value:
    return tensor.dtype.lower(), tensor.shape, tensor.digest.lower()
