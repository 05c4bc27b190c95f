"""After an overflow the scale backs off, and only the scaler's own rule raises it again."""

from collections.abc import Iterator

from parity_tests.loop.faults import NotShown, fault
from parity_tests.loop.recording import MOST_OVERFLOWS, RecordedStep, Recording
from parity_tests.loop.report import Fault


def check(trial: Recording) -> Iterator[Fault]:
    yield from _check_that_it_falls(trial)
    yield from _check_that_it_stays(trial)


def _check_that_it_falls(trial: Recording) -> Iterator[Fault]:
    steps = trial.injected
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
        yield fault("scale-is-pinned", number, seen, line=line)


def _check_that_it_stays(trial: Recording) -> Iterator[Fault]:
    first = trial.injected[0]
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
                    line = trial.scalers.get(scaling.scaler) or scaling.line
                    yield fault("scaler-is-made-anew", step.number, seen, line=line)
                successors.add(scaling.scaler)
            if scaling.scale > scales.setdefault(scaling.scaler, scaling.scale):
                seen = f"{backed_off}, but was set to {scaling.scale:g} before step {step.number}."
                yield fault("scale-is-pinned", step.number, seen)
        for update in step.updates:
            if update.by_hand and update.after > update.before:
                seen = f"{backed_off}, but was set to {update.after:g} at step {step.number}."
                yield fault("scale-is-pinned", step.number, seen, line=update.line)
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
    old = {step.before[weight] for weight in overflow.held}
    are_old = [step.before[weight] in old for weight in inspected & step.moved]
    return 2 * sum(are_old) > len(are_old)
