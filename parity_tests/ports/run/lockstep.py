"""Runs programs on the oracle and on the ports at once."""

from collections.abc import Sequence, Set
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from functools import cached_property

from parity_tests.cases.situation import Situation
from parity_tests.ports.plan.settings import Fit
from parity_tests.ports.run.translation import run_translated
from parity_tests.ports.situations import situations
from parity_tests.ports.subjects.oracle import Answers, Oracle
from parity_tests.ports.subjects.subject import Run, Subject
from parity_tests.protocol import ops
from parity_tests.protocol.answers import Observation
from parity_tests.protocol.world import repaired


@dataclass(frozen=True)
class Trial:
    """One program, the oracle's answers, and one port's."""

    program: ops.Program
    expected: list[Observation]
    run: Run

    @cached_property
    def situations(self) -> list[set[Situation]]:
        return situations(self.program, self.expected)

    @property
    def compared(self) -> int:
        return len(self.run.observations) - self.run.not_sent

    def up_to(self, index: int) -> "Trial":
        run = replace(self.run, observations=self.run.observations[: index + 1])
        return Trial(self.program[: index + 1], self.expected[: index + 1], run)


@dataclass(frozen=True)
class _Fatal:
    """A kind of op that a port broke down on."""

    kind: str
    situations: Set[Situation]
    run: Run


class Lockstep:
    """It serves one check, in which a port is not asked again what it has broken down on."""

    def __init__(self, oracle: Oracle, ports: Sequence[Subject], threads: Executor) -> None:
        self.oracle, self.ports, self._threads = oracle, ports, threads
        self._fatal: dict[Subject, list[_Fatal]] = {port: [] for port in ports}
        self.greetings = {port: port.greet() for port in ports}

    def run(self, programs: Sequence[ops.Program]) -> list[list[Trial]]:
        """The trials of each port."""
        expected = self._threads.submit(self.oracle.recall, programs)
        pending = [self._threads.submit(self._run, p, programs, expected) for p in self.ports]
        return [trials.result() for trials in pending]

    def try_out(self, port: Subject, programs: Sequence[ops.Program]) -> list[Trial]:
        """For programs that are not worth keeping in the cache."""
        return self._run(port, programs, self._threads.submit(self.oracle.ask, programs))

    def clear_of(
        self, programs: list[ops.Program], unwanted: Set[Situation], fit: Fit
    ) -> list[ops.Program]:
        """Without the ops in those situations. That moves the others, so it takes a few passes."""
        clear: list[ops.Program] = []
        programs = list(map(fit, programs))
        for passes_left in (2, 1, 0) if unwanted else ():
            answered, programs = zip(programs, self.oracle.recall(programs), strict=True), []
            for program, expected in answered:
                hit = [not unwanted.isdisjoint(here) for here in situations(program, expected)]
                if not any(hit):
                    clear.append(program)
                elif passes_left:
                    kept = (op for op, is_hit in zip(program, hit, strict=True) if not is_hit)
                    programs.append(fit(repaired(kept)))
                else:
                    clear.append(program[: hit.index(True)])
        return [program for program in (*clear, *programs) if program]

    def _run(
        self, port: Subject, programs: Sequence[ops.Program], expected: Future[Answers]
    ) -> list[Trial]:
        """Carries on past a breakdown, keeping clear of the ops that would bring it again."""
        fatal, trials = self._fatal[port], list[Trial]()
        while rest := range(len(trials), len(programs)):
            stops = [
                _first_fatal(programs[i], expected.result()[i], fatal) if fatal else None
                for i in rest
            ]
            batch = [programs[i][: stop and stop[0]] for i, stop in zip(rest, stops, strict=True)]
            runs = run_translated(
                port, self.greetings[port], batch, lambda: expected.result()[rest.start :]
            )
            for i, stop, run in zip(rest, stops, runs, strict=False):
                trials.append(trial := Trial(programs[i], expected.result()[i], run))
                if run.trouble and run.was_asked:
                    at = min(len(run.observations), len(trial.program) - 1)
                    fatal.append(_Fatal(trial.program[at].kind, trial.situations[at], run))
                elif stop and run.was_asked:
                    run.trouble, run.tail = stop[1].run.trouble, stop[1].run.tail
        return trials


def _first_fatal(
    program: ops.Program, expected: list[Observation], fatal: list[_Fatal]
) -> tuple[int, _Fatal] | None:
    for index, here in enumerate(situations(program, expected)):
        for known in fatal:
            if program[index].kind == known.kind and known.situations <= here:
                return index, known
    return None
