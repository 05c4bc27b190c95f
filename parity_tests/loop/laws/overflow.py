"""An overflow leaves no trace: no weight or optimizer state changes, and the scale backs off."""

from collections.abc import Iterator

from parity_tests.loop.faults import Broken, NotShown
from parity_tests.loop.laws import scale as scale_law
from parity_tests.loop.recording import (
    MOST_OVERFLOWS,
    Conditions,
    Overflow,
    RecordedStep,
    Recording,
    Rerun,
)

_SCALE = 3 * 2.0**14  # an unusual one, so that a scale that is set anew cannot pass for a kept one
_LONG_WATCH = 1000  # steps, to see an epoch end
_SHORT_WATCH = MOST_OVERFLOWS + 4


def check(run: Rerun, clean: Recording, *, compare_backoffs: bool) -> list[Recording]:
    """Returns the runs with an overflow. `clean` is a run without one."""
    trials: list[Recording] = []
    kinds = _steps_by_kind(clean)
    for steps in kinds:
        trial = run(_overflow_at(steps[0], _SHORT_WATCH if trials else _LONG_WATCH))
        _require_recovery(trial, clean)
        _require_no_late_change(run, trial, steps[1:])
        # With another backoff, the scale must still change nothing.
        twin = run(_overflow_at(steps[0], _SHORT_WATCH, without_nan=True)._replace(backoff=0.125))
        _require_recovery(twin, clean)
        if compare_backoffs and (difference := scale_law.first_difference(trial, twin)):
            scale_law.require_repeatable(run, twin)
            raise scale_law.unequal("scale-is-out-of-date", trial, twin, *difference, None)
        trials.append(trial)
    if not any(step.trains for trial in trials for step in _steps_after(trial)):
        raise NotShown(
            "the loop takes too few steps: none moves a weight after the injected overflow. Train "
            "for more steps, and go on after one that is skipped."
        )
    for overflow in _further_overflows(max(kinds, key=len)):
        trial = run(Conditions(overflow.step, _SCALE, overflow=overflow))
        _require_skips(trial)
        if injected(trial):
            trials.append(trial)
    return trials


def _further_overflows(steps: list[RecordedStep]) -> Iterator[Overflow]:
    """A loop may hide only those that come after a warm-up, or before a step's last batch."""
    first, last = steps[0], steps[-1]
    if last is not first:
        yield Overflow(last.number, len(last.scalings))
    is_alike = len(first.inspections) == len({scaling.line for scaling in first.scalings}) == 1
    if is_alike and first.scalings[1:] and all(s.accumulates for s in first.scalings[1:]):
        yield Overflow(first.number, losses=1)


def injected(trial: Recording) -> list[RecordedStep]:
    return [step for step in trial.steps if step.is_injected]


def _steps_after(trial: Recording) -> list[RecordedStep]:
    return trial.steps[injected(trial)[-1].number :]


def _overflow_at(step: RecordedStep, watch: int, *, without_nan: bool = False) -> Conditions:
    overflow = Overflow(step.number, len(step.scalings), without_nan)
    return Conditions(max(watch, step.number + _SHORT_WATCH), _SCALE, overflow=overflow)


def _steps_by_kind(clean: Recording) -> list[list[RecordedStep]]:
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


def _require_recovery(trial: Recording, clean: Recording) -> None:
    assert trial.conditions.overflow
    _require_skips(trial)
    if not any(step.overflowed for step in injected(trial)):
        raise NotShown(
            f"the overflow injected at step {trial.conditions.overflow.step} reached no optimizer. "
            "Call backward() on what scaler.scale() returns, and take the same steps in every run."
        )
    _require_a_backoff(trial)
    _require_the_backoff_to_last(trial)
    _require_later_steps_to_train(trial, clean)


def _require_skips(trial: Recording) -> None:
    for step in injected(trial):
        _require_a_skip(step, trial)
    if trial.error:
        raise NotShown.of(trial)


def _require_a_skip(step: RecordedStep, trial: Recording) -> None:
    """An optimizer with a separate loss, which is never scaled, is free to move."""
    number, at = step.number, f"With an overflow at step {step.number}"
    held = _held(step) | set(step.non_finite)
    changed = [tensor for tensor in step.changed if tensor[0] in held]
    changed += ((weight, "") for weight in step.non_finite)
    name = trial.name(changed[0]) if changed else None
    for inspection in step.inspections:
        if inspection.was_injected and not inspection.overflow:
            seen = f"{at}, the scaler found none{f', and {name} changed' if name else ''}."
            raise Broken("overflow-is-hidden", number, seen, tensor=name, line=inspection.line)
    if changed:
        lines = [direct.line for direct in step.direct_steps if changed[0][0] in direct.weights]
        cause = "step-bypasses-the-scaler" if lines else "skipped-step-changes-weights"
        line = lines[0] if lines else None
        raise Broken(cause, number, f"{at}, {name} changed.", tensor=name, line=line)
    if step.direct_steps and not step.inspections:
        seen = f"{at}, the scaler was never asked to look."
        raise Broken("step-bypasses-the-scaler", number, seen, line=step.direct_steps[0].line)


def _held(step: RecordedStep) -> set[int]:
    reached = (i for i in step.inspections if i.overflow or i.was_injected)
    return {weight for inspection in reached for weight in inspection.weights}


def _require_no_late_change(run: Rerun, trial: Recording, others: list[RecordedStep]) -> None:
    """A change after update() must come with the next such step too, or it is an epoch's end."""

    def changed(one: Recording) -> list[str]:
        steps = injected(one)[:1]
        return [one.name(t) for step in steps for t in step.changed_later if t[0] in _held(step)]

    if (names := changed(trial)) and others and changed(run(_overflow_at(others[0], _SHORT_WATCH))):
        number = injected(trial)[0].number
        seen = f"With an overflow at step {number}, {names[0]} changed after update()."
        raise Broken("skipped-step-changes-weights", number, seen, tensor=names[0])


def _require_a_backoff(trial: Recording) -> None:
    steps = injected(trial)
    for inspection in (i for i in steps[0].inspections if i.overflow):
        updates = [u for step in steps for u in step.updates if u.scaler == inspection.scaler]
        if any(update.after < update.before for update in updates):
            continue
        by_hand = [update for update in updates if update.by_hand]
        if updates and not by_hand and len(steps) < MOST_OVERFLOWS:
            raise NotShown(
                "the loop ended before its scale backed off. To tell hysteresis from a pinned "
                f"scale, it must take {steps[0].number + MOST_OVERFLOWS} steps."
            )
        number, line = steps[0].number, (by_hand or updates)[0].line if updates else inspection.line
        seen = f"With an overflow at step {number}, the scale did not fall from {steps[0].scale:g}."
        raise Broken("scale-is-pinned", number, seen, line=line)


def _require_the_backoff_to_last(trial: Recording) -> None:
    """Only the scaler's rule may raise the scale again."""
    first = injected(trial)[0]
    scales = {update.scaler: update.before for update in first.updates}
    successors = {inspection.scaler for inspection in first.inspections if inspection.overflow}
    backed_off = f"The scale backed off after an overflow at step {first.number}"
    for step in trial.steps[first.number - 1 :]:
        if _has_gone_back(step, first, trial):
            break
        for scaling in step.scalings if step is not first else ():
            if scaling.scaler not in scales and _takes_over(step, scaling.scaler, first):
                if scaling.scale not in (scales.get(each) for each in successors):
                    seen = f"{backed_off}, but a new scaler starts over at step {step.number}."
                    raise Broken("scaler-is-made-anew", step.number, seen, line=scaling.line)
                successors.add(scaling.scaler)
            if scaling.scale > scales.setdefault(scaling.scaler, scaling.scale):
                seen = f"{backed_off}, but was set to {scaling.scale:g} before step {step.number}."
                raise Broken("scale-is-pinned", step.number, seen)
        for update in step.updates:
            if update.by_hand and update.after > update.before:
                seen = f"{backed_off}, but was set to {update.after:g} at step {step.number}."
                raise Broken("scale-is-pinned", step.number, seen, line=update.line)
            scales[update.scaler] = update.after


def _has_gone_back(step: RecordedStep, overflow: RecordedStep, trial: Recording) -> bool:
    """A loop may go back to a checkpoint from before the overflow, and so to its scale."""

    def weights(at: RecordedStep) -> list[bytes | None]:
        return [at.before.get(weight) for weight in sorted(at.inspected)]

    earlier = trial.steps[: overflow.number]
    since = trial.steps[overflow.number - 1 : step.number - 1]
    return any(weights(step) == weights(old) for old in earlier) and any(
        weights(step) != weights(new) for new in since if new.inspected == overflow.inspected
    )


def _takes_over(step: RecordedStep, scaler: int, overflow: RecordedStep) -> bool:
    """It does if it trains mostly the same weights. Values tell, since the model may be new too."""
    inspected = {w for i in step.inspections if i.scaler == scaler for w in i.weights}
    old = {step.before[weight] for weight in _held(overflow)}
    are_old = [step.before[weight] in old for weight in inspected & step.moved]
    return 2 * sum(are_old) > len(are_old)


def _require_later_steps_to_train(trial: Recording, clean: Recording) -> None:
    first = injected(trial)[0]
    at = f"After an overflow at step {first.number}"
    pairs = zip(_steps_after(trial), clean.steps[injected(trial)[-1].number :], strict=False)
    later = [step for step, without in pairs if without.trains and not without.non_finite]
    for step in later[:_SHORT_WATCH]:
        if step.non_finite:
            name = trial.names[step.non_finite[0]]
            seen = f"{at}, {name} became inf or NaN at step {step.number}."
            raise Broken("overflow-lingers", step.number, seen, tensor=name)
    same = [step for step in later if step.inspected & _held(first)]
    if same and all(step.overflowed for step in same):
        seen = f"{at}, every later step overflowed too."
        raise Broken("overflow-lingers", same[0].number, seen)
