"""Holds subjects to the named cases and the searches, and says how each went."""

from collections.abc import Iterable, Mapping, Sequence, Set
from functools import cached_property

from parity_tests.cases import CASES, Case, case_about
from parity_tests.cases.situation import (
    CHANGED_AFTER_TORCH_2_10,
    MISUSE,
    UNDEFINED_ON_CUDA,
    Situation,
)
from parity_tests.harness.bench import repaired
from parity_tests.harness.comparison import VIEWS, Comparison
from parity_tests.harness.errors import CouldNotRun
from parity_tests.harness.explain import Explainer, cause_of, is_other_torch
from parity_tests.harness.findings import Finding, Outcome, status_of
from parity_tests.harness.lockstep import Lockstep, Trial
from parity_tests.harness.shrink import shrink
from parity_tests.harness.subject import Subject
from parity_tests.protocol import ops
from parity_tests.protocol.features import Feature, needs_of

_MOST_FINDINGS = 12  # in one part of a search, since each costs a shrink


class Judge:
    def __init__(
        self,
        lockstep: Lockstep,
        subjects: Sequence[Subject],
        witnesses: Sequence[Subject] = (),
        *,
        core_only: bool = False,
        known_failures: Mapping[str, str] = {},
    ) -> None:
        """Witnesses are not judged. They only add a column to a divergence's table."""
        self.lockstep = lockstep
        self.subjects = subjects
        self.offers = frozenset.intersection(*(subject.offers for subject in subjects))

        self._explainer = Explainer(lockstep.oracle, [*witnesses, *subjects])
        self._known_failures = known_failures
        self._left_out = dict.fromkeys(MISUSE if core_only else (), "--level core")
        if is_other_torch(lockstep.oracle):
            self._left_out |= dict.fromkeys(CHANGED_AFTER_TORCH_2_10, "changed after torch 2.10")
        if lockstep.oracle.launch.device == "cuda":
            self._left_out |= dict.fromkeys(UNDEFINED_ON_CUDA, "torch has no one answer on CUDA")

    def check_cases(self, cases: Sequence[Case]) -> list[Outcome]:
        """In one batch, but for a case about a view, which needs that view compared."""
        batch = [c for c in cases if not self._why_left_out(c) and not VIEWS.keys() & c.about]
        trials = self.lockstep.compare([case.program for case in batch], self._comparisons)
        by_name = {case.name: trial for case, trial in zip(batch, trials, strict=True)}
        return [self._judge_case(case, by_name.get(case.name)) for case in cases]

    def search(self, name: str, batches: Iterable[Sequence[ops.Program]]) -> Outcome:
        known = (case for case in CASES if case.name in self._known_failures)
        excluded = {*self._left_out, *(situation for case in known for situation in case.about)}
        findings: dict[tuple[str, str], Finding] = {}
        causes: set[tuple[Subject, Situation, str]] = set()
        compared = 0
        for batch in batches:
            # Steering clear of the faults found so far lets the search reach the ones behind them.
            programs = self._clear_of(batch, excluded | {cause for _, cause, _ in causes})
            for trial in self.lockstep.compare(programs, self._comparisons):
                compared += trial.compared
                found = [self._explainer.breakdown(trial, s) for s in trial.breakdowns]
                for subject, difference in trial.differences.items():
                    here = trial.situations[difference.index]
                    is_new = not any((subject, s, difference.field) in causes for s in here)
                    if is_new and len(causes) < _MOST_FINDINGS:
                        cause, finding = self._explain(trial, subject, self._comparisons[subject])
                        causes.add((subject, cause, difference.field))
                        found.append(finding)
                findings = {(f.subject, f.replay_file): f for f in found} | findings
        if not compared and not findings:
            return Outcome(name, "search", "left out", reason="known failures leave nothing of it")
        listed = list(findings.values())
        return Outcome(name, "search", status_of(listed), compared, listed)

    def replay(self, name: str, program: ops.Program) -> Outcome:
        if lacking := needs_of(program) - self.offers:
            raise CouldNotRun(f"{name} needs what is not offered: {', '.join(sorted(lacking))}.")
        # With the views that fail left out, as when it was found; then with all, if that passes.
        for comparisons in (
            self._comparisons,
            self._leaving_out({s: set() for s in self.subjects}),
        ):
            (trial,) = self.lockstep.compare([program], comparisons)
            findings = [self._explainer.breakdown(trial, subject) for subject in trial.breakdowns]
            for subject, difference in trial.differences.items():
                about = case_about(cause_of(trial.situations[: difference.index + 1]))
                findings.append(self._explainer.divergence(trial, subject, about))
            if findings:
                break
        return Outcome(name, "replay", status_of(findings), trial.compared, findings)

    @cached_property
    def _failing_views(self) -> dict[Subject, set[Situation]]:
        failing: dict[Subject, set[Situation]] = {subject: set() for subject in self.subjects}
        for view, field in VIEWS.items():
            about_it = [c.program for c in CASES if view in c.about and not self._why_left_out(c)]
            for trial in self.lockstep.compare(about_it, self._leaving_out(failing)):
                for subject, difference in trial.differences.items():
                    if difference.field == field:
                        failing[subject].add(view)
        return failing

    @cached_property
    def _comparisons(self) -> dict[Subject, Comparison]:
        return self._leaving_out(self._failing_views)

    def _leaving_out(self, views: Mapping[Subject, Set[Situation]]) -> dict[Subject, Comparison]:
        return {subject: Comparison(subject.offers, views[subject]) for subject in self.subjects}

    def _why_left_out(self, case: Case) -> str | None:
        wanted = needs_of(case.program)
        if Situation.SAVED_STATE in case.about:
            wanted.add(Feature.STATE)
        if lacking := wanted - self.offers:
            return f"not offered: {', '.join(sorted(lacking))}"
        return next((self._left_out[s] for s in case.about if s in self._left_out), None)

    def _judge_case(self, case: Case, trial: Trial | None) -> Outcome:
        if reason := self._why_left_out(case):
            return Outcome(case.name, case.area, "left out", reason=reason)
        comparisons = self._comparisons
        if trial is None:
            others = {s: views - set(case.about) for s, views in self._failing_views.items()}
            comparisons = self._leaving_out(others)
            (trial,) = self.lockstep.compare([case.program], comparisons)
        # The values that cases expect are the CPU's. Elsewhere, torch alone is the oracle.
        is_on_cpu = self.lockstep.oracle.launch.device == "cpu"
        if is_on_cpu and (surprise := case.surprise_in(trial.expected)):
            reason = f"torch itself does not do what {case.name} says: {surprise}."
            return Outcome(case.name, case.area, "could not run", reason=reason)
        findings = [self._explainer.breakdown(trial, subject) for subject in trial.breakdowns]
        is_known = case.name in self._known_failures
        for subject in trial.differences:
            if is_known or self._failing_views[subject] & set(case.about):
                finding = self._explainer.divergence(trial, subject, case_about(case.about[0]))
            else:
                _, finding = self._explain(trial, subject, comparisons[subject])
            findings.append(finding)
        status, reason = status_of(findings), ""
        if not findings and trial.compared < len(case.program):
            status, reason = "left out", "it goes on from the wrong gradients of a skipped step"
        elif is_known and trial.breakdowns:
            findings = [finding for finding in findings if finding.kind == "breakdown"]
            status = "could not run"
        elif is_known and findings:
            status, reason = "known", self._known_failures[case.name]
        elif is_known:
            status, reason = (
                "failed",
                f"{case.name} is listed as a known failure, but passes. Take it off the list.",
            )
        return Outcome(case.name, case.area, status, trial.compared, findings, reason)

    def _explain(
        self, trial: Trial, subject: Subject, comparison: Comparison
    ) -> tuple[Situation, Finding]:
        shortest = shrink(self.lockstep, trial, subject, comparison)
        cause = cause_of(shortest.situations)
        return cause, self._explainer.divergence(shortest, subject, case_about(cause))

    def _clear_of(
        self, programs: Sequence[ops.Program], excluded: Set[Situation]
    ) -> Sequence[ops.Program]:
        """Without the ops in those situations. That moves the others, so it takes a few passes."""
        clear: list[ops.Program] = []
        for passes_left in (2, 1, 0) if excluded else ():
            trials, programs = self.lockstep.expect(programs), []
            for trial in trials:
                hit = [not excluded.isdisjoint(here) for here in trial.situations]
                if not any(hit):
                    clear.append(trial.program)
                elif passes_left:
                    kept = (op for op, is_hit in zip(trial.program, hit, strict=True) if not is_hit)
                    programs.append(repaired(kept))
                else:
                    clear.append(trial.program[: hit.index(True)])
        return [program for program in (*clear, *programs) if program]
