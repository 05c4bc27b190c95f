"""This runs a training loop on a port until its memory stands still, or has plainly not."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean, median

from parity_tests.cases import memory
from parity_tests.ports.plan.adapter import Adapter
from parity_tests.ports.run.translation import without_updates
from parity_tests.ports.run.trial import Trial
from parity_tests.ports.subjects.subject import Subject
from parity_tests.protocol import ops
from parity_tests.protocol.features import Feature
from parity_tests.protocol.world import World

# Any other count is exact. The allocator's bytes are not, since a JVM also compiles meanwhile.
BYTES, FEWEST_BYTES = "bytes", 128
# Not a leak: what the port leaves for the caller's PointerScope to free.
LEFT_TO_SCOPE = "left to the scope"


@dataclass(frozen=True)
class Leak:
    unit: str
    for_each_loop: float
    by_call: dict[str, float]  # empty if it is too rare to be traced to one

    def as_pinned(self) -> str:
        """Returns it without what can vary from one check to the next."""
        rates = self.by_call or {"three iterations": self.for_each_loop}
        amounts = [f"{rate:.3g} in {call}" for call, rate in rates.items()]
        return "; ".join([self.unit, *(amounts if self.unit != BYTES else [])])


@dataclass(frozen=True)
class Memory:
    trial: Trial  # the last one
    leaks: Sequence[Leak] = ()
    left_to_scope: float = 0  # pointers in each loop
    seconds: float = 0  # of the whole measurement

    @property
    def is_measured(self) -> bool:
        """A call that is rejected has no chance to leak."""
        return not any(seen.rejected for seen in self.trial.reply.observations)


def measure(port: Subject, offers: Set[Feature], adapter: Adapter) -> Memory:
    found, start = [], time.monotonic()
    for set_up, calls in (_as_offered(loop, offers) for loop in memory.LOOPS):
        if calls:
            loop = without_updates(calls) if adapter.step_updates else calls
            found.append(_measure(port, offers, adapter(set_up), loop))
            if found[-1].trial.reply.trouble:
                break
    worst = max(
        found, key=lambda m: (bool(m.trial.reply.trouble), not m.is_measured, m.left_to_scope)
    )
    # All of them count, or a pinned leak would excuse another.
    leaks = {leak.as_pinned(): leak for seen in found for leak in seen.leaks}
    return replace(worst, leaks=list(leaks.values()), seconds=time.monotonic() - start)


def _measure(port: Subject, offers: Set[Feature], set_up: ops.Program, loop: ops.Program) -> Memory:
    for times in memory.ROUNDS:
        window = [ops.Repeat(times, tuple(loop))] if Feature.REPEAT in offers else loop * times
        counted = [*window, ops.CountMemory()] * memory.WINDOWS
        trial = _run(port, [*set_up, ops.CountMemory(), *counted])
        # The first half is for caches to fill.
        rates = {
            unit: [change / times for change in changes[memory.WINDOWS // 2 :]]
            for unit, changes in _changes(trial).items()
        }
        if trial.reply.trouble:
            return Memory(trial)
        left = max(rates.pop(LEFT_TO_SCOPE, [0]))
        if not any(_may_grow(unit, seen) for unit, seen in rates.items()):
            break
    growing = [unit for unit in rates if _grows_steadily(unit, rates[unit])]
    # Bytes grow with anything else that does, and are too noisy to say more.
    units = [unit for unit in growing if unit != BYTES] or growing
    by_call = _changes_by_call(port, set_up, loop) if units else {}
    leaks = [Leak(unit, median(rates[unit]), _rates(unit, by_call[unit])) for unit in units]
    return Memory(trial, leaks, left)


def _may_grow(unit: str, rates: Sequence[float]) -> bool:
    return sorted(rates)[-3] > FEWEST_BYTES if unit == BYTES else sum(rates) > 0


def _grows_steadily(unit: str, rates: Sequence[float]) -> bool:
    if unit != BYTES:
        return min(rates) > 0
    usual = median(rates)
    return usual > FEWEST_BYTES and median(abs(rate - usual) for rate in rates) < usual / 4


def _changes_by_call(
    port: Subject, set_up: ops.Program, loop: ops.Program
) -> dict[str, dict[str, list[int]]]:
    named = list(memory.named(loop)) * 8
    counted = [op for call, name in named for op in (call, *([ops.CountMemory()] if name else []))]
    trial = _run(port, [*set_up, ops.CountMemory(), *loop * 2, ops.CountMemory(), *counted])
    by_call: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for unit, changes in _changes(trial).items():
        for name, change in zip((name for _, name in named if name), changes[1:], strict=False):
            by_call[unit].setdefault(name, []).append(change)
    return by_call


def _rates(unit: str, changes: dict[str, list[int]]) -> dict[str, float]:
    rates = {name: (median if unit == BYTES else fmean)(seen) for name, seen in changes.items()}
    traced = [name for name in sorted(rates, key=lambda name: -rates[name]) if rates[name] > 0]
    return {name: rates[name] for name in (traced[:1] if unit == BYTES else traced)}


def _as_offered(loop: memory.Loop, offers: Set[Feature]) -> memory.Loop:
    world = World()
    set_up = loop.set_up if Feature.FUSED in offers else loop.set_up[:1]

    def kept(program: ops.Program) -> Iterator[ops.Op]:
        for op in program:
            if isinstance(op, ops.Backward):
                op = ops.Backward({k: v for k, v in op.gradients.items() if k in world.parameters})
            if ops.needs(op) <= offers and world.admit(op):
                yield op

    return memory.Loop(list(kept(set_up)), list(kept(loop.calls)))


def _run(port: Subject, program: ops.Program) -> Trial:
    return Trial(program, [], port.run([program])[0], set())


def _changes(trial: Trial) -> dict[str, list[int]]:
    """Returns how each unit changes from one count to the next."""
    answered = zip(trial.program, trial.reply.observations, strict=False)
    counts = [seen.memory for op, seen in answered if isinstance(op, ops.CountMemory)]
    units = [unit for first in counts[:1] for unit in first if all(unit in c for c in counts)]
    if not units and not trial.reply.trouble:
        trial.reply.trouble = "offers memory, but does not always count the same things"
    return {unit: [b[unit] - a[unit] for a, b in pairwise(counts)] for unit in units}
