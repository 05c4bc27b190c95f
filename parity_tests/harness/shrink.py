"""Finds the shortest, plainest program that shows the same difference.

It works on ops and not on hypothesis's choices, so it serves named cases as well as searches.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from parity_tests.cases.situation import ORDINARY, Situation
from parity_tests.harness import simplify
from parity_tests.harness.bench import repaired
from parity_tests.harness.comparison import Comparison
from parity_tests.harness.explain import cause_of
from parity_tests.harness.lockstep import Lockstep, Trial
from parity_tests.harness.subject import Subject
from parity_tests.protocol import ops, wire
from parity_tests.protocol.features import needs_of

_BUDGET = 20_000  # ops: a count and not a time, so that the result is repeatable
_BATCH = 6


def shrink(lockstep: Lockstep, trial: Trial, subject: Subject, comparison: Comparison) -> Trial:
    return _Shrinker(lockstep, trial, subject, comparison).run()


class _Shrinker:
    def __init__(
        self, lockstep: Lockstep, trial: Trial, subject: Subject, comparison: Comparison
    ) -> None:
        self._lockstep, self._subject, self._comparison = lockstep, subject, comparison
        self._best = self._up_to_difference(trial)
        self._tried: set[bytes] = set()
        self._budget = _BUDGET

    def run(self) -> Trial:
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
        while self._budget > 0 and (batch := list(islice(candidates, _BATCH))):
            trials = self._lockstep.compare(batch, {self._subject: self._comparison})
            self._budget -= sum(map(_cost, trials))
            for trial in trials:
                self._tried.add(wire.encode(trial.program))
                if self._shows_the_same(trial):
                    self._best = self._up_to_difference(trial)
                    candidates = self._untried(simpler(self._best.program))
                    break

    def _untried(self, candidates: Iterator[ops.Program]) -> Iterator[ops.Program]:
        for program in map(repaired, candidates):
            if (
                0 < len(program) <= len(self._best.program)
                and needs_of(program) <= self._subject.offers
                and wire.encode(program) not in self._tried
            ):
                yield program

    def _shows_the_same(self, trial: Trial) -> bool:
        """A candidate may not differ in a new situation, where it could have met another fault."""
        difference = trial.differences.get(self._subject)
        if difference is None or difference.field != self._best.differences[self._subject].field:
            return False
        reached = trial.situations[: difference.index + 1]
        allowed = self._best.situations[-1] | _HARMLESS
        return reached[-1] <= allowed and cause_of(reached) <= cause_of(self._best.situations)

    def _up_to_difference(self, trial: Trial) -> Trial:
        difference = trial.differences[self._subject]
        end = difference.index + 1
        return Trial(trial.program[:end], trial.expected[:end], {self._subject: difference})


# Taking out a backward pass brings the last two.
_HARMLESS = ORDINARY | {Situation.MISSING_GRADIENT, Situation.STEP_WITHOUT_SCALING}


def _cost(trial: Trial) -> int:
    """In ops, of which one on large tensors counts as many."""
    values = sum(len(held) + 10 for held in trial.expected[-1].parameters.values())
    return len(trial.program) * (1 + values // 100)
