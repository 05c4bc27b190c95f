"""Runs the cases and the searches, and keeps what is needed to judge them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import chain

from parity_tests.cases import Case
from parity_tests.cases.memory import NO_LEAK
from parity_tests.cases.situation import Situation
from parity_tests.ports.explain.sighting import Sighting, sightings_in
from parity_tests.ports.explain.symptoms import Symptom, fresh_differences
from parity_tests.ports.plan.scope import Scope
from parity_tests.ports.run import leaks
from parity_tests.ports.run.comparison import Comparison, Difference
from parity_tests.ports.run.lockstep import Lockstep, Trial
from parity_tests.ports.run.workers import Lanes
from parity_tests.ports.search.parts import Part, drawing
from parity_tests.ports.subjects.subject import Subject

Likeness = tuple[Symptom, Situation]  # of sightings that are not shrunk yet
SAMPLES = 2  # of each likeness: each costs a shrink, and a fault can show in most programs


@dataclass(frozen=True)
class CaseEvidence:
    trial: Trial
    differences: list[Difference]
    sightings: list[Sighting]
    memory: leaks.Memory | None = None


@dataclass
class SearchEvidence:
    seconds: float
    compared: int = 0
    differing: int = 0  # programs
    samples: dict[Likeness, list[Sighting]] = field(default_factory=dict)
    breakdowns: dict[str, Trial] = field(default_factory=dict)


@dataclass
class Evidence:
    """About one port, by the name of each case and part."""

    port: Subject
    cases: dict[str, CaseEvidence] = field(default_factory=dict)
    searches: dict[str, SearchEvidence] = field(default_factory=dict)


def gather(
    lanes: Lanes, scope: Scope, cases: Sequence[Case], parts: Sequence[Part]
) -> list[Evidence]:
    cases = [case for case in cases if not scope.why_left_out(case)]
    parts = [part for part in parts if not scope.why_left_out(part)]
    comparison = Comparison(scope.offers)
    gathered = [Evidence(port) for port in lanes.first.ports]

    def work(lockstep: Lockstep, share: slice) -> None:
        with drawing(parts[share], scope.offers, lanes.cache) as drawn:
            # First, while a port that leaks has little to count.
            measured = lockstep.ports if NO_LEAK in cases[share] else []
            memories = [leaks.measure(port, scope.offers, scope.fit) for port in measured]
            searched = (lockstep.clear_of(p, scope.left_out.keys(), scope.fit) for p in drawn)
            batches = chain([[case.program for case in cases[share]]], searched)
            ran = _one_ahead(map(lockstep.run, batches), lanes.threads)
            for evidence, trials in zip(gathered, next(ran), strict=True):
                for case, trial in zip(cases[share], trials, strict=True):
                    evidence.cases[case.name] = _examined(trial, comparison)
            for evidence, memory in zip(gathered, memories, strict=False):
                evidence.cases[NO_LEAK.name] = _with_memory(evidence.cases[NO_LEAK.name], memory)
            for part, of_each_port in zip(parts[share], ran, strict=True):
                for evidence, trials in zip(gathered, of_each_port, strict=True):
                    evidence.searches[part.name] = _sampled(trials, comparison)

    lanes.spread(work)
    return gathered


def seconds_by_name(gathered: Sequence[Evidence]) -> dict[str, float]:
    """The ports run side by side, so a case or a search takes as long as its slowest."""
    seconds: dict[str, float] = defaultdict(float)
    for evidence in gathered:
        for name, case in evidence.cases.items():
            seconds[name] = max(seconds[name], (case.memory or case.trial.run).seconds)
        for name, search in evidence.searches.items():
            seconds[name] = max(seconds[name], search.seconds)
    return seconds


def _one_ahead(
    batches: Iterator[list[list[Trial]]], threads: Executor
) -> Iterator[list[list[Trial]]]:
    """The ports work on the next batch while this one is looked at."""
    coming = threads.submit(next, batches, None)
    while batch := coming.result():
        coming = threads.submit(next, batches, None)
        yield batch


def _examined(trial: Trial, comparison: Comparison) -> CaseEvidence:
    differences = comparison.differences(trial)
    fresh, _ = fresh_differences(trial, differences)
    return CaseEvidence(trial, differences, list(sightings_in(trial, fresh)))


def _with_memory(seen: CaseEvidence, memory: leaks.Memory) -> CaseEvidence:
    """A leak is a difference too, so that it can be pinned."""
    leak = [Difference(0, "leak", None, memory.leak.as_pinned())] if memory.leak else []
    trial = memory.trial if memory.trial.run.trouble else seen.trial
    return CaseEvidence(trial, [*seen.differences, *leak], seen.sightings, memory)


def _sampled(trials: Sequence[Trial], comparison: Comparison) -> SearchEvidence:
    found = SearchEvidence(sum(trial.run.seconds for trial in trials))
    for trial in trials:
        fresh, blind = fresh_differences(trial, comparison.differences(trial))
        found.compared += max(0, trial.compared - blind)
        found.differing += bool(fresh)
        for sighting in sightings_in(trial, fresh):
            alike = found.samples.setdefault((sighting.symptom, sighting.cause), [])
            alike[:] = shortest_few([*alike, sighting])
        if trial.run.trouble:
            broken = trial.up_to(len(trial.run.observations))
            found.breakdowns.setdefault(
                broken.program[-1].kind if trial.run.was_asked else "", broken
            )
    return found


def shortest_few(sightings: Sequence[Sighting]) -> list[Sighting]:
    return sorted(sightings, key=lambda sighting: len(sighting.program))[:SAMPLES]
