"""Finds the shortest, plainest program that shows the same thing as a given one.

It works on ops and not on hypothesis's choices, so it serves named cases as well as searches.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Generic, Protocol, TypeVar

from parity_tests.ports.explain import simplify
from parity_tests.protocol import ops, wire
from parity_tests.protocol.answers import Observation
from parity_tests.protocol.world import repaired

_BATCH = 6


class Example(Protocol):
    """A program whose last op shows something, and the oracle's answers to it."""

    @property
    def program(self) -> ops.Program: ...

    @property
    def expected(self) -> Sequence[Observation]: ...


E = TypeVar("E", bound=Example)


def cost(program: ops.Program) -> int:
    """In ops, of which one on large tensors counts as many."""
    repeated = sum(op.times * len(op.calls) for op in program if isinstance(op, ops.Repeat))
    return len(wire.encode(program)) // 50 + repeated // 2


class Shrinker(Generic[E]):
    def __init__(
        self, start: E, first_alike: Callable[[E, list[ops.Program]], E | None], budget: int
    ) -> None:
        """The budget counts ops and not seconds, so that the result is repeatable."""
        self._best, self._first_alike, self.budget = start, first_alike, budget
        self._tried: set[bytes] = set()

    def run(self) -> E:
        self._exhaust(simplify.with_one_operator)
        start = None
        while start is not self._best:
            start = self._best
            self._exhaust(lambda program: simplify.fast_forwarded(program, self._best.expected))
            width = len(self._best.program) // 2
            while width > 0:
                self._exhaust(partial(simplify.shortened, width=width))
                width = width - 1 if width <= 5 else max(width // 2, 5)
            self._exhaust(lambda program: simplify.with_a_plain_scale(program, self._best.expected))
            self._exhaust(simplify.unwrapped)
            self._exhaust(simplify.with_plainer_tensors)
            self._exhaust(simplify.with_plainer_ops)
        return self._best

    def _exhaust(self, simpler: Callable[[ops.Program], Iterator[ops.Program]]) -> None:
        candidates = self._untried(simpler(self._best.program))
        while self.budget > 0 and (batch := list(islice(candidates, _BATCH))):
            self.budget -= sum(map(cost, batch))
            if found := self._first_alike(self._best, batch):
                self._tried.add(wire.encode(self._best.program))
                self._best = found
                candidates = self._untried(simpler(found.program))
            else:
                self._tried.update(map(wire.encode, batch))

    def _untried(self, candidates: Iterator[ops.Program]) -> Iterator[ops.Program]:
        own = wire.encode(self._best.program)
        for program in map(repaired, candidates):
            text = wire.encode(program)
            if (
                0 < len(program) <= len(self._best.program)
                and text != own
                and text not in self._tried
            ):
                yield program
