"""Says how each case and search went for one port, given its known failures."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

from parity_tests.cases import CASES, Case, later_torch
from parity_tests.cases.situation import OF_ANY_CALL, Situation
from parity_tests.ports.explain.causes import Causes, plainness
from parity_tests.ports.explain.diagnosis import Diagnosis
from parity_tests.ports.explain.sighting import Sighting
from parity_tests.ports.explain.wording import Explainer
from parity_tests.ports.findings import Finding, Outcome, status_of
from parity_tests.ports.grade.known import FOUND, Entry, KnownFailures, Pins
from parity_tests.ports.plan.scope import Scope
from parity_tests.ports.run.comparison import Comparison, Difference
from parity_tests.ports.run.lockstep import Lockstep, Trial
from parity_tests.ports.run.results import Evidence, Likeness, shortest_few
from parity_tests.ports.search.parts import Part
from parity_tests.protocol import notation
from parity_tests.protocol.notation import text_of

# The fields that were not compared from the start.
_EDITIONS = {"optimizer": 2, "buffer": 2, "loss_changed": 2}
_MASKED = {Situation.SAVED_STATE, Situation.SKIPPED_GRADIENTS}


class Grader:
    """A difference passes in two ways only.

    In a listed case, it is the pinned one. Where the list could not pin it (in a random program,
    or in a case that is newer than the list), it has the same cause as one that is listed.
    """

    def __init__(
        self, evidence: Evidence, known: KnownFailures, scope: Scope, lockstep: Lockstep
    ) -> None:
        self._evidence, self._known, self._scope = evidence, known, scope
        port = evidence.port
        self._shortest = Diagnosis(lockstep, port, scope).shortest
        oracle = lockstep.oracle.subject.launch
        self._explain = Explainer(
            lockstep.oracle.greeting.name, scope.oracle_title, scope.names[port], port.launch,
            (*port.launch.flags, *(oracle.flags if oracle.is_ours else ())), scope.torch_version,
            scope.whose_rule,
        )  # fmt: skip
        self._listed = [name for name in known.entries if name in evidence.cases]
        self._found: dict[Likeness, list[Sighting]] = {}
        for name in sorted(evidence.searches):
            for likeness, samples in evidence.searches[name].samples.items():
                self._found[likeness] = shortest_few([*self._found.get(likeness, []), *samples])

    def case(self, case: Case) -> Outcome:
        entry = self._known.entries.get(case.name)
        outcome = partial(Outcome, case.name, case.area)
        if reason := self._scope.why_left_out(case):
            if entry and entry.pins and case.needs - self._scope.offers:
                return outcome("failed", reason=f"{case.name} is pinned, but is now {reason}.")
            if not case.about:  # it was written in order to be run
                return outcome("could not run", reason=f"{case.name} needs what is {reason}.")
            return outcome("left out", reason=reason)
        seen = self._evidence.cases[case.name]
        trial, compared = seen.trial, seen.trial.compared
        is_taught = case.about and self._scope.has_our_expected_values
        if is_taught and (surprise := case.first_surprise(trial.expected)):
            reason = f"The oracle does not do what {case.name} says of call {surprise[0] + 1}."
            return outcome("could not run", reason=reason)
        findings: list[Finding] = []
        if trial.run.trouble:
            findings.append(self._explain.breakdown(trial))
        elif not case.about and (surprise := case.first_surprise(trial.run.observations)):
            is_right = not case.first_surprise(trial.expected)
            if is_right and not seen.differences:
                unseen = f"{', '.join(surprise[1])}, which the port does not show"
                return outcome("could not run", reason=f"{case.name} expects {unseen}.")
            # Where the oracle meets an expectation, a divergence says it all.
            if entry or not is_right or all(self._is_known(s, case) for s in seen.sightings):
                findings.append(self._explain.surprise(case, trial, *surprise))
        if entry is None:
            findings += (self._divergence(s) for s in seen.sightings if not self._is_known(s, case))
            if seen.memory and seen.memory.leak:
                findings.append(self._explain.leak(seen.memory.leak))
        elif not seen.differences and not findings:
            stale = f"{case.name} is listed as a known failure, but passes. Take it off the list."
            return outcome("failed", compared, reason=stale)
        elif changes := entry.changes(
            _pins(trial, seen.differences), trial.expected[: len(trial.run.observations)]
        ):
            findings.append(self._explain.change(case.name, trial, changes))
        if seen.differences and not findings:
            reason = entry.reason if entry else "it fails for a difference that is listed"
            return outcome("known", compared, [], reason, is_pinned=bool(entry and entry.pins))
        if seen.memory and not findings and not seen.memory.is_measured:
            caveat = "leaks not measured, since it rejects a call of an ordinary loop"
            return outcome("left out", reason=caveat, caveat=caveat)
        if seen.memory and not findings and (left := seen.memory.left_to_scope):
            caveat = "free of leaks only inside the caller's PointerScope"
            return outcome("passed", compared, [], self._explain.scope_remark(left), caveat=caveat)
        is_fitted = case.about and case is not CASES.get(case.name)
        if is_fitted and not findings and {*case.about} - OF_ANY_CALL.union(*trial.situations):
            return outcome("left out", compared, reason="what it is about cannot come about here")
        return outcome(status_of(findings), compared, findings)

    def search(self, part: Part) -> Outcome:
        if reason := self._scope.why_left_out(part):
            return Outcome(part.name, "search", "left out", reason=reason)
        seen = self._evidence.searches[part.name]
        findings = list(map(self._explain.breakdown, seen.breakdowns.values()))
        for sighting in (s for likeness in seen.samples for s in self._found[likeness]):
            if not self._is_known(sighting):
                findings.append(self._divergence(sighting))
        status = status_of(findings) if findings or seen.compared else "left out"
        met_known = 0 if findings else seen.differing
        return Outcome(part.name, "search", status, seen.compared, findings, met_known=met_known)

    def pinned(self, cases: Sequence[Case]) -> Iterator[tuple[str, Entry]]:
        """All that differs now. A cause that only the search has met brings its own program."""
        failing = []
        for case in cases:
            seen = self._evidence.cases.get(case.name)
            if seen and seen.differences:
                failing.append(case.name)
                pins = _pins(seen.trial, seen.differences)
                old = self._known.entries.get(case.name)
                first = map(self._reason_for, map(self._shortest, seen.sightings))
                entry = old or Entry(next(first, self._breach_of(case)))
                yield case.name, replace(entry, pins=pins)
            elif not seen and case.name in self._known.entries and case.needs <= self._scope.offers:
                yield case.name, self._known.entries[case.name]  # this check left it out
        causes = self._causes_in(failing if self._found else [])
        for shortest in self._shortest_found():
            if not causes.explaining(shortest, loosely=True):
                causes.add([(name := f"{FOUND}{shortest.cause.value}", shortest)])
                differences = Comparison(self._scope.offers).differences(shortest.trial)
                pins = _pins(shortest.trial, differences)
                yield name, Entry(self._reason_for(shortest), pins, shortest.program)

    def _reason_for(self, shortest: Sighting) -> str:
        if cause := self._known_causes.explaining(shortest, loosely=False):
            return self._known.entries[self._known_causes.seen_in[cause]].reason
        return self._breach_of(self._case_about(shortest))

    def _breach_of(self, case: Case) -> str:
        whose = self._scope.whose_rule
        return f"breaks {whose[0].lower()}{whose[1:]}: {case.rule}"

    def _divergence(self, sighting: Sighting) -> Finding:
        shortest = self._shortest(sighting)
        is_typical = self._causes.of[shortest] is shortest.cause
        return self._explain.divergence(shortest, self._case_about(shortest), is_typical)

    def _case_about(self, shortest: Sighting) -> Case:
        case = self._scope.standard.case_about(shortest, self._causes.of[shortest])
        if case.holds_in(self._scope.torch_version):
            return case
        return next(later for later in later_torch.CASES if later.about[0] is case.about[0])

    def _shortest_found(self) -> list[Sighting]:
        found = (sighting for samples in self._found.values() for sighting in samples)
        return sorted(map(self._shortest, found), key=plainness)

    def _is_known(self, sighting: Sighting, case: Case | None = None) -> bool:
        if not self._listed:
            return False
        if _was_masked_in_version_1(sighting, self._unpinned):
            return True
        edition = _EDITIONS.get(sighting.symptom.field, 1)
        if case and max(case.edition, edition) <= self._known.edition:
            return False  # it could have been listed
        shortest = self._shortest(sighting)
        cause = self._known_causes.explaining(shortest, loosely=True)
        return bool(cause or self._unpinned & shortest.met - _MASKED)

    @cached_property
    def _unpinned(self) -> set[Situation]:
        """A list without pins has always stood for all that its cases are about."""
        names = (name for name, entry in self._known.entries.items() if not entry.pins)
        return {situation for name in names if name in CASES for situation in CASES[name].about}

    @cached_property
    def _known_causes(self) -> Causes:
        return self._causes_in(self._listed)

    @cached_property
    def _causes(self) -> Causes:
        causes = self._causes_in(sorted(self._evidence.cases))
        causes.add((("the search", found) for found in self._shortest_found()), loosely=True)
        return causes

    def _causes_in(self, names: Sequence[str]) -> Causes:
        """What a search has found comes second, as it did when it was pinned."""
        cases, causes = self._evidence.cases, Causes()
        for is_found in (False, True):
            group = (name for name in names if name.startswith(FOUND) is is_found)
            causes.add((name, self._shortest(s)) for name in group for s in cases[name].sightings)
        return causes


def _pins(trial: Trial, differences: Sequence[Difference]) -> Pins:
    def remark(difference: Difference) -> str:
        call = notation.call(trial.program[difference.index]).partition("(")[0]
        return f"not {text_of(difference.wanted)[:60]}, after {call}()"

    return {(d.index, d.path): (text_of(d.got), remark(d)) for d in differences}


def _was_masked_in_version_1(sighting: Sighting, unpinned: set[Situation]) -> bool:
    """These two show in most cases, and a version 1 file lists only the few that are about them."""
    if sighting.symptom.field == "state":
        return Situation.SAVED_STATE in unpinned
    is_skipped = Situation.SKIPPED_GRADIENTS in sighting.trial.situations[-1]
    return (
        sighting.symptom.field == "gradients"
        and is_skipped
        and Situation.SKIPPED_GRADIENTS in unpinned
    )
