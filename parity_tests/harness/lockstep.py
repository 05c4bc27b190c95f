"""Runs programs on torch and on the subjects at once, and compares them after every op."""

from collections.abc import Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

from parity_tests.cases.situation import Situation
from parity_tests.harness.comparison import Comparison, Difference
from parity_tests.harness.errors import CouldNotRun
from parity_tests.harness.situations import situations
from parity_tests.harness.subject import Run, Subject, describe_tail
from parity_tests.protocol import ops
from parity_tests.protocol.answers import Observation


@dataclass
class Trial:
    """One program, and how each subject did on it."""

    program: ops.Program
    expected: list[Observation]
    differences: dict[Subject, Difference] = field(default_factory=dict)
    breakdowns: dict[Subject, Run] = field(default_factory=dict)
    compared: int = 0  # ops on which every subject was compared

    @cached_property
    def situations(self) -> list[set[Situation]]:
        return situations(self.program, self.expected)


@dataclass(frozen=True)
class _Fatal:
    """A kind of op that a subject broke down on, and is not asked again."""

    kind: str
    situations: Set[Situation]
    run: Run


class Lockstep:
    def __init__(self, oracle: Subject) -> None:
        self.oracle = oracle
        self._threads = ThreadPoolExecutor(8)
        self._fatal: dict[Subject, list[_Fatal]] = {}

    def expect(self, programs: Sequence[ops.Program]) -> list[Trial]:
        """What torch does."""
        runs = self.oracle.run(programs)
        if runs and runs[-1].trouble:
            raise CouldNotRun(
                f"torch itself {runs[-1].trouble}. Check its installation, and run again."
                + describe_tail(runs[-1].tail)
            )
        return [Trial(p, run.observations) for p, run in zip(programs, runs, strict=True)]

    def compare(
        self, programs: Sequence[ops.Program], subjects: dict[Subject, Comparison]
    ) -> list[Trial]:
        expected = self._threads.submit(self.expect, programs)
        pending = {s: self._threads.submit(self._run, s, programs, expected) for s in subjects}
        runs = {subject: future.result() for subject, future in pending.items()}
        trials = expected.result()
        for number, trial in enumerate(trials):
            trial.compared = len(trial.program)
            for subject, comparison in subjects.items():
                run = runs[subject][number]
                difference, compared = comparison.first_difference(
                    trial.program, trial.expected, run.observations
                )
                trial.compared = min(trial.compared, compared)
                if difference:
                    trial.differences[subject] = difference
                if run.trouble:
                    trial.breakdowns[subject] = run
        return trials

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _run(
        self, subject: Subject, programs: Sequence[ops.Program], expected: Future[list[Trial]]
    ) -> list[Run]:
        """Carries on past a breakdown, keeping clear of the ops that would bring it again."""
        fatal = self._fatal.setdefault(subject, [])
        runs: list[Run] = []
        while len(runs) < len(programs):
            rest = range(len(runs), len(programs))
            stops = [_first_fatal(expected.result()[i], fatal) if fatal else None for i in rest]
            batch = [
                programs[i][: stop[0]] if stop else programs[i]
                for i, stop in zip(rest, stops, strict=True)
            ]
            for stop, run in zip(stops, subject.run(batch), strict=False):
                if run.trouble and run.was_asked:
                    trial = expected.result()[len(runs)]
                    at = min(len(run.observations), len(trial.program) - 1)
                    fatal.append(_Fatal(trial.program[at].kind, trial.situations[at], run))
                elif stop and run.was_asked:
                    run.trouble, run.tail = stop[1].run.trouble, stop[1].run.tail
                runs.append(run)
        return runs


def _first_fatal(trial: Trial, fatal: list[_Fatal]) -> tuple[int, _Fatal] | None:
    for index, op in enumerate(trial.program):
        for known in fatal:
            if op.kind == known.kind and known.situations <= trial.situations[index]:
                return index, known
    return None
