"""The scale changes nothing: a power of two only moves exponents, so unscaling is exact."""

import math
from itertools import takewhile, zip_longest

from parity_tests.loop.faults import NotShown, fault
from parity_tests.loop.recording import Line, RecordedStep, Recording, Rerun
from parity_tests.loop.report import Fault

_LARGEST_SCALE = 2.0**64  # above it, float32 itself starts to run out of exponents
_CAUSES = {
    "left over": "gradients-are-left-over",
    "backward": "loss-is-not-scaled-once",
    "scaled": "scaled-gradients-are-changed",
    "unscaled": "gradients-are-unscaled-twice",
    "repaired": "scaled-gradients-are-changed",
}


def check(run: Rerun, low: Recording, high: Recording) -> Fault | None:
    if difference := first_difference(low, high):
        require_repeatable(run, low, high)
        step, weight = difference
        cause, line = _cause(run, low, high, step, weight)
        return unequal(cause, low, high, step, weight, line)
    if high.error:
        raise NotShown.of(high)
    return None


def require_steps_compared(low: Recording, high: Recording) -> int:
    """Returns the number of steps that moved weights alike at two scales."""
    pairs = _comparable(low, high)
    if shown := sum(one.trains and one.scale != other.scale for one, other in pairs):
        return shown
    raise NotShown(
        "no step moved a weight at two different scales. Let the scaler keep its own scale, and "
        "train for more steps."
    )


def first_difference(one: Recording, other: Recording) -> tuple[int, int] | None:
    """Returns the number of the step, and the weight."""
    for ours, theirs in _comparable(one, other):
        for weight, digest in ours.after.items():
            if theirs.after.get(weight) != digest:
                return ours.number, weight
    shorter, longer = sorted((one, other), key=lambda recording: len(recording.steps))
    has_returned = not shorter.was_stopped and not shorter.error
    if has_returned and len(_comparable(one, other)) == len(shorter.steps):
        for step in longer.steps[len(shorter.steps) :]:  # that the other run did not take
            if step.moved:
                return step.number, min(step.moved)
    return None


def require_repeatable(run: Rerun, *recordings: Recording) -> None:
    """This is needed only if two runs differ. If they agree, they have shown it already."""
    for recording in recordings:
        if difference := first_difference(
            recording, run(recording.conditions._replace(is_repeat=True))
        ):
            step, weight = difference
            name = recording.names.get(weight, "a weight")
            raise NotShown(
                f"the loop is not repeatable: two runs alike differ in {name} after step {step}. "
                "Give it a fixed seed, and let nothing in it depend on the time."
            )


def unequal(
    cause: str, one: Recording, other: Recording, step: int, weight: int, line: Line
) -> Fault:
    name = (one.names | other.names)[weight]
    scales = (f"{recording.steps[:step][-1].scale:g}" for recording in (one, other))
    seen = f"After step {step}, {name} differs between runs at the scales {' and '.join(scales)}."
    return fault(cause, step, seen, tensor=name, line=line)


def _comparable(one: Recording, other: Recording) -> list[tuple[RecordedStep, RecordedStep]]:
    """A ceiling or a floor can put the scales at a distance that is no power of two."""

    def is_exact(pair: tuple[RecordedStep, RecordedStep]) -> bool:
        return all(
            math.frexp(ours.scale)[0] == math.frexp(theirs.scale)[0]
            and max(ours.scale, theirs.scale) <= _LARGEST_SCALE
            for ours, theirs in zip(pair[0].scalings, pair[1].scalings, strict=False)
        )

    return list(takewhile(is_exact, zip(one.steps, other.steps, strict=False)))


def _cause(
    run: Rerun, low: Recording, high: Recording, number: int, weight: int
) -> tuple[str, Line]:
    if "float16" in low.dtypes:
        raise NotShown(
            "gradients pass through float16 even with autocast off, so the scale does change them. "
            "Give the loop float32 data and weights."
        )
    monitored = (
        run(recording.conditions._replace(steps=number, monitored=weight))
        for recording in (high, low)
    )
    for changes in zip_longest(*(recording.changes for recording in monitored)):
        if changes[0] != changes[1]:
            # Clipping may leave the gradient of one run alone, which then has no such change.
            change = min(filter(None, changes), key=lambda change: change.kind == "backward")
            break
    else:
        change = None
    step = high.steps[:number][-1]
    bypasses = [d for d in step.bypasses if weight in d.weights - step.inspected]
    if bypasses:
        return "gradients-are-never-unscaled", bypasses[0].line
    if not change:
        return "scale-reaches-the-weights", None
    return _CAUSES[change.kind], change.line
