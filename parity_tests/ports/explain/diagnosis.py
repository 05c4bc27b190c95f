"""Shrinks a program that shows a symptom, and keeps to that symptom while it does."""

from dataclasses import replace

from parity_tests.cases.situation import Situation
from parity_tests.ports.explain import simplify
from parity_tests.ports.explain.shrink import Shrinker, cost
from parity_tests.ports.explain.sighting import ACTS, Sighting, sightings_in
from parity_tests.ports.explain.symptoms import SAID_BY, Symptom, fresh_differences, symptoms_in
from parity_tests.ports.plan.scope import Scope
from parity_tests.ports.run.comparison import Comparison
from parity_tests.ports.run.lockstep import Lockstep, Trial
from parity_tests.ports.subjects.subject import Subject
from parity_tests.protocol import ops, wire

# In ops, for one program and for all of a port's.
_BUDGET, _TOTAL_BUDGET = 20_000, 400_000
# A plainer program may meet these anew: taking out a backward pass brings the first two.
_HARMLESS = ACTS | {
    Situation.MISSING_GRADIENT, Situation.STEP_WITHOUT_SCALING, Situation.BACKWARD,
    Situation.SKIPPED_GRADIENTS, Situation.REGION, Situation.PROBE, Situation.FLOAT16_REGION,
}  # fmt: skip


class Diagnosis:
    def __init__(self, lockstep: Lockstep, port: Subject, scope: Scope) -> None:
        self._lockstep, self._port, self._can_run = lockstep, port, scope.can_run
        self._comparison = Comparison(scope.offers)
        self._budget = _TOTAL_BUDGET
        # Failures with one cause shrink along the same paths.
        self._trials: dict[bytes, Trial] = {}
        self._shortest: dict[tuple[bytes, Symptom], Sighting] = {}

    def shortest(self, sighting: Sighting) -> Sighting:
        key = wire.encode(sighting.program), sighting.symptom
        if key not in self._shortest:
            self._shortest[key] = self._shrunk(sighting)
        return self._shortest[key]

    def _shrunk(self, sighting: Sighting) -> Sighting:
        if self._budget <= 0:
            return sighting
        if not self._first_alike(sighting, [sighting.program]):
            return replace(sighting, is_repeatable=False)
        if sooner := self._when_spelled_out(sighting):
            return self.shortest(sooner)
        shortest = Shrinker(sighting, self._first_alike, _BUDGET).run()
        if sooner := self._when_spelled_out(shortest):  # a long repetition may be short by now
            return self.shortest(sooner)
        # A wrong count may have become a wrong scale on the way, which says more.
        telling = (
            SAID_BY.get(shortest.symptom.field, ()) if shortest.symptom.what != "gradients" else ()
        )
        beside = symptoms_in(shortest.program[-1], shortest.differences)
        return replace(
            shortest, symptom=next((s for s in beside if s.field in telling), shortest.symptom)
        )

    def _when_spelled_out(self, sighting: Sighting) -> Sighting | None:
        """An op that stands for several calls may only hide a plainer difference."""
        louder = simplify.spelled_out(sighting.program)
        if louder == sighting.program or not self._can_run(louder):
            return None
        (trial,) = self._run([louder])
        fresh, _ = fresh_differences(trial, self._comparison.differences(trial))
        return next(sightings_in(trial, fresh), None)

    def _first_alike(self, known: Sighting, programs: list[ops.Program]) -> Sighting | None:
        for trial in self._run(list(filter(self._can_run, programs))):
            fresh, _ = fresh_differences(trial, self._comparison.differences(trial))
            for differences in fresh:
                index = differences[0].index
                for symptom in symptoms_in(trial.program[index], differences):
                    found = Sighting(trial.up_to(index), symptom, differences)
                    if symptom == known.symptom and _is_alike(found, known):
                        return found
        return None

    def _run(self, programs: list[ops.Program]) -> list[Trial]:
        keys = list(map(wire.encode, programs))
        new = {
            k: program for k, program in zip(keys, programs, strict=True) if k not in self._trials
        }
        self._budget -= sum(map(cost, new.values()))
        self._trials |= zip(
            new, self._lockstep.try_out(self._port, list(new.values())), strict=True
        )
        return [self._trials[key] for key in keys]


def _is_alike(found: Sighting, known: Sighting) -> bool:
    """In a situation that is new, it could have met another fault."""
    return found.act == known.act and found.met <= known.met | _HARMLESS
