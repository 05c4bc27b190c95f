"""One symptom in one program."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

from parity_tests.cases.situation import Situation
from parity_tests.ports.explain.rules import suspects_of
from parity_tests.ports.explain.symptoms import Symptom, independent, symptoms_in
from parity_tests.ports.run.comparison import Difference
from parity_tests.ports.run.lockstep import Trial
from parity_tests.protocol import ops
from parity_tests.protocol.answers import Observation

# What the oracle does at a call. A program in which it does something else shows another fault.
ACTS = frozenset({
    Situation.CLEAN_STEP, Situation.SKIPPED_STEP, Situation.BACKOFF, Situation.GROWTH,
    Situation.CLEAN_UPDATE,
})  # fmt: skip


@dataclass(frozen=True, eq=False)
class Sighting:
    """A symptom, at the last call of a trial."""

    trial: Trial
    symptom: Symptom
    differences: list[Difference]  # all that arise at that call
    is_repeatable: bool = True

    @property
    def program(self) -> ops.Program:
        return self.trial.program

    @property
    def expected(self) -> list[Observation]:
        return self.trial.expected

    @cached_property
    def suspects(self) -> list[Situation]:
        return suspects_of(self.symptom, self.trial.situations)

    @property
    def cause(self) -> Situation:
        return self.suspects[0]

    @property
    def act(self) -> frozenset[Situation]:
        return ACTS & self.trial.situations[-1]

    @property
    def harms(self) -> set[Hashable]:
        """What other symptoms of the same fault would have in common with this one."""
        symptom, is_rounding = self.symptom, self.symptom.how == "rounding"
        if symptom.field in ("parameters", "gradients", "optimizer"):
            return {("tensors", is_rounding, self.act)}
        if symptom.field not in ("scale", "state"):
            return {symptom.what}
        harms: set[Hashable] = {("schedule", is_rounding, self.act)}
        if symptom.field == "state":
            harms.add("state")
        if symptom.call == "update":  # it may follow from a step that looked right by chance
            step = Situation.SKIPPED_STEP if Situation.BACKOFF in self.act else Situation.CLEAN_STEP
            harms.add(("tensors", False, frozenset({step})))
        return harms

    @cached_property
    def met(self) -> set[Situation]:
        return set().union(*self.trial.situations)


def sightings_in(trial: Trial, fresh: list[list[Difference]]) -> Iterator[Sighting]:
    """The first of each symptom."""
    seen = set()
    for differences in fresh:
        index = differences[0].index
        for symptom in independent(list(symptoms_in(trial.program[index], differences))):
            if symptom not in seen:
                seen.add(symptom)
                yield Sighting(trial.up_to(index), symptom, differences)
