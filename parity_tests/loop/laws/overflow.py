"""An overflow leaves no trace: no weight or optimizer state changes, and the scale backs off."""

from collections.abc import Iterator

from parity_tests.loop.faults import NotShown, fault
from parity_tests.loop.laws import backoff, scale
from parity_tests.loop.recording import (
    MOST_OVERFLOWS,
    Conditions,
    Inspection,
    Overflow,
    RecordedStep,
    Recording,
    Rerun,
    Slot,
)
from parity_tests.loop.report import Fault

SCALE = 3 * 2.0**14  # an unusual one, so that a scale that is set anew cannot pass for a kept one
_WATCH = MOST_OVERFLOWS + 4  # steps after the overflow, in a run that does not go to the end
_GENTLE = 0.999  # a backoff that leaves a usable scale after thousands of overflows
_ROUNDING = 2.0**-20  # of a weight's largest value: a few units in float32's last place


class Overflows:
    """These are the runs with an overflow. `clean` is a run without one."""

    def __init__(self, run: Rerun, clean: Recording) -> None:
        self.trials: list[Recording] = []
        self.renormalised: set[str] = set()
        self._run, self._clean = run, clean

    def check(self, *, compare_backoffs: bool) -> Iterator[Fault]:
        kinds = steps_by_kind(self._clean)
        for steps in kinds:
            yield from self._check_recovery(steps, compare_backoffs=compare_backoffs)
        if not any(step.trains for trial in self.trials for step in _steps_after(trial)):
            raise NotShown(
                "the loop takes too few steps: none moves a weight after the injected overflow. "
                "Train for more steps, and go on after one that is skipped."
            )
        usual = max(kinds, key=len)
        for overflow in _further_overflows(usual):
            trial = self._run(
                Conditions(overflow.step, SCALE, overflow=overflow, finds_averages=True)
            )
            yield from self._check_skips(trial)
            if trial.injected:
                self.trials.append(trial)
        yield from self._check_every_step(usual[0].number)
        # A loop may stop at a NaN loss on purpose, so only a scaler that is left stuck counts.
        nan = Overflow(usual[0].number, 0, in_forward=True)
        yield from skipped_update(self._run(Conditions(nan.step + 1, SCALE, overflow=nan)))

    def _check_every_step(self, first: int) -> Iterator[Fault]:
        """A fault may show in only some steps. A loop may well give up in this run."""
        steps = self._clean.steps
        overflow = Overflow(first, max(len(step.scalings) for step in steps), lasts=True)
        trial = self._run(Conditions(len(steps), SCALE, backoff=_GENTLE, overflow=overflow))
        yield from skipped_update(trial)
        for step in trial.injected:
            if step.non_finite or any(i.reached and not i.overflow for i in step.inspections):
                yield from self._check_a_skip(step, trial)
                return

    def summary(self) -> Iterator[str]:
        numbers = sorted({trial.injected[0].number for trial in self.trials})
        yield (
            f"overflow injected at step {' and '.join(map(str, numbers))}, "
            f"watched up to step {len(self.trials[0].steps)}"
        )
        if self.renormalised:
            names = ", ".join(sorted(self.renormalised)[:3])
            yield f"renormalised or restored in a skipped step: {names}"

    def _check_recovery(
        self, steps: list[RecordedStep], *, compare_backoffs: bool
    ) -> Iterator[Fault]:
        conditions = self._at(steps[0])
        to_the_end = conditions._replace(steps=max(conditions.steps, self._clean.conditions.steps))
        trial = self._run(conditions if self.trials else to_the_end)
        self.trials.append(trial)
        yield from self._check_trial(trial)
        yield from self._check_late_changes(trial, steps[1:])
        # With another backoff, the scale must still change nothing.
        twin = self._run(self._at(steps[0], without_nan=True)._replace(backoff=0.125))
        yield from self._check_trial(twin)
        if compare_backoffs and (difference := scale.first_difference(trial, twin)):
            scale.require_repeatable(self._run, twin)
            yield scale.unequal("scale-is-out-of-date", trial, twin, *difference, None)

    def _at(self, step: RecordedStep, *, without_nan: bool = False) -> Conditions:
        last = max(min(step.number + _WATCH, self._clean.conditions.steps), step.number + 1)
        overflow = Overflow(step.number, len(step.scalings), without_nan)
        return Conditions(last, SCALE, overflow=overflow)

    def _check_trial(self, trial: Recording) -> Iterator[Fault]:
        assert trial.conditions.overflow
        yield from self._check_skips(trial)
        if not any(step.overflowed for step in trial.injected):
            raise NotShown(
                f"the overflow injected at step {trial.conditions.overflow.step} reached no "
                "optimizer. Call backward() on what scaler.scale() returns, and take the same "
                "steps in every run."
            )
        yield from backoff.check(trial)
        yield from _check_later_steps(trial, self._clean)

    def _check_skips(self, trial: Recording) -> Iterator[Fault]:
        yield from skipped_update(trial)
        for step in trial.injected:
            yield from self._check_a_skip(step, trial)
        if trial.error:
            raise NotShown.of(trial)

    def _check_a_skip(self, step: RecordedStep, trial: Recording) -> Iterator[Fault]:
        """An optimizer with a separate loss, which is never scaled, is free to move."""
        number, at = step.number, f"With an overflow at step {step.number}"
        for inspection in step.inspections:
            if hidden := self._hidden(inspection, step, trial):
                name = trial.names[min(hidden)]
                seen = f"{at}, the scaler found no inf or NaN in the gradient of {name}."
                line = self._repairing_line(trial, number, min(hidden)) or inspection.line
                yield fault("overflow-is-hidden", number, seen, tensor=name, line=line)
        changed = [(weight, "") for weight in step.non_finite]
        for tensor in self._traces(trial, step, step.changed)[:1] or changed[:1]:
            lines = [direct.line for direct in step.bypasses if tensor[0] in direct.weights]
            cause = "step-bypasses-the-scaler" if lines else "skipped-step-changes-weights"
            name, line = trial.name(tensor), next(iter(lines), None)
            yield fault(cause, number, f"{at}, {name} changed.", tensor=name, line=line)
        if step.direct_steps and not step.inspections:
            seen = f"{at}, the scaler was never asked to look."
            yield fault("step-bypasses-the-scaler", number, seen, line=step.direct_steps[0].line)

    def _hidden(self, inspection: Inspection, step: RecordedStep, trial: Recording) -> set[int]:
        """Backward is linear, so an inf at every loss reaches each gradient that was not 0."""
        overflow, clean = trial.conditions.overflow, self._clean.steps[step.number - 1 :]
        assert overflow
        expected: set[int] = set()
        if clean and step.number == overflow.step and len(clean[0].scalings) <= overflow.losses:
            expected = clean[0].with_nonzero_gradient & inspection.reached
        if inspection.reached and not inspection.overflow:
            return expected or set(inspection.reached)
        return expected - inspection.non_finite

    def _repairing_line(self, trial: Recording, number: int, weight: int) -> str | None:
        changes = self._run(trial.conditions._replace(steps=number, monitored=weight)).changes
        return next((change.line for change in changes if change.kind == "repaired"), None)

    def _check_late_changes(self, trial: Recording, others: list[RecordedStep]) -> Iterator[Fault]:
        """A change after update() must come with the next such step too, or an epoch has ended."""

        def changed(one: Recording) -> list[str]:
            steps = one.injected[:1]
            return [one.name(t) for s in steps for t in self._traces(one, s, s.changed_later)]

        if (names := changed(trial)) and others and changed(self._run(self._at(others[0]))):
            number = trial.injected[0].number
            seen = f"With an overflow at step {number}, {names[0]} changed after update()."
            yield fault("skipped-step-changes-weights", number, seen, tensor=names[0])

    def _traces(self, trial: Recording, step: RecordedStep, changed: list[Slot]) -> list[Slot]:
        traces = [tensor for tensor in changed if tensor[0] in step.held]
        if traces and not step.bypasses and not step.non_finite:
            renormalised = self._renormalised(trial, step)
            self.renormalised |= {trial.name(tensor) for tensor in traces if tensor in renormalised}
            return [tensor for tensor in traces if tensor not in renormalised]
        return traces

    def _renormalised(self, trial: Recording, skipped: RecordedStep) -> set[Slot]:
        """A constraint undoes part of each update, and only rounds where there was none.

        Decay and noise, however small, do as much in a skipped step as in any other.
        """
        last = min(trial.conditions.steps, skipped.number + _WATCH)
        steps = self._run(trial.conditions._replace(steps=last, measures_by_hand=True)).steps
        return {
            (weight, "")
            for again in steps[skipped.number - 1 : skipped.number]
            for weight, distance in again.by_hand.items()
            if distance <= _ROUNDING
            and any(step.trains and step.by_hand.get(weight, 0) > 16 * distance for step in steps)
        }


def check_without_a_scaler(run: Rerun, clean: Recording) -> Iterator[Fault]:
    """Gradients do overflow in float16, so such a loop must skip that step in some way."""
    first = steps_by_kind(clean)[0][0]
    overflow = Overflow(first.number, len(first.scalings))
    trial = run(Conditions(first.number, SCALE, overflow=overflow))
    for step in trial.injected:
        for weight in step.non_finite[:1]:
            name, line = trial.names[weight], step.direct_steps[0].line
            how = "Its scaler is disabled" if trial.has_disabled_scaler else "It has no scaler"
            seen = f"{how}, and an overflow at step {step.number} leaves inf or NaN in {name}."
            yield fault("float16-without-a-scaler", step.number, seen, tensor=name, line=line)
            return
    raise NotShown(
        "the loop uses no enabled scaler, and handles float16's overflows in a way of its own, "
        "whose scale cannot be set. Use torch's GradScaler."
    )


def skipped_update(recording: Recording) -> Iterator[Fault]:
    if event := recording.skipped_update:
        seen = (
            f"In the run {recording.conditions}, no update() followed this call in step "
            f"{event.step}, so the scaler raised an error in the next iteration."
        )
        yield fault("update-is-skipped", event.step, seen, line=event.line)


def steps_by_kind(clean: Recording) -> list[list[RecordedStep]]:
    """Steps that other lines take, as at the end of an epoch, need a separate overflow.

    The first of a kind is passed over where it can be, since it has no optimizer state to change.
    """
    kinds: dict[object, list[RecordedStep]] = {}
    for step in clean.steps:
        if step.trains or step.non_finite:
            calls = (step.scalings, step.inspections, step.direct_steps, step.updates)
            lines = tuple(frozenset(call.line for call in each) for each in calls)
            # A framework or a helper may step two optimizers from one line.
            sizes = frozenset(len(inspection.weights) for inspection in step.inspections)
            kinds.setdefault((lines, sizes), []).append(step)
    return [steps[1:] or steps for steps in kinds.values()]


def _further_overflows(steps: list[RecordedStep]) -> Iterator[Overflow]:
    """A loop may hide only those that come after a warm-up, or before a step's last batch."""
    first, last = steps[0], steps[-1]
    yield Overflow(last.number, len(last.scalings))
    is_alike = len(first.inspections) == len({scaling.line for scaling in first.scalings}) == 1
    if is_alike and first.scalings[1:] and all(s.accumulates for s in first.scalings[1:]):
        yield Overflow(first.number, losses=1)


def _steps_after(trial: Recording) -> list[RecordedStep]:
    return trial.steps[trial.injected[-1].number :]


def _check_later_steps(trial: Recording, clean: Recording) -> Iterator[Fault]:
    first = trial.injected[0]
    at = f"After an overflow at step {first.number}"
    pairs = zip(_steps_after(trial), clean.steps[trial.injected[-1].number :], strict=False)
    later = [step for step, without in pairs if without.trains and not without.non_finite]
    same = [step for step in later if step.inspected & first.held]
    if spoilt := next((step for step in later[:_WATCH] if step.non_finite), None):
        name = trial.names[spoilt.non_finite[0]]
        seen = f"{at}, {name} became inf or NaN at step {spoilt.number}."
        yield fault("overflow-lingers", spoilt.number, seen, tensor=name)
    elif same and all(step.overflowed for step in same):
        yield fault("overflow-lingers", same[0].number, f"{at}, every later step overflowed too.")
