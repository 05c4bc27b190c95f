"""The scale changes nothing: a power of two only moves exponents, so unscaling is exact."""

import math
from dataclasses import replace
from itertools import takewhile, zip_longest

from parity_tests.loop.faults import NotShown, fault
from parity_tests.loop.report import Fault
from parity_tests.loop.trace import Line, Run, Step, Trace

_LARGEST_SCALE = 2.0**64  # above it, float32 itself starts to run out of exponents
_CAUSES = {
    "left over": "gradients-are-left-over",
    "backward": "loss-is-not-scaled-once",
    "scaled": "scaled-gradients-are-changed",
    "unscaled": "gradients-are-unscaled-twice",
}


def check(run: Run, low: Trace, high: Trace) -> Fault | int:
    """The fault, or the number of steps that moved weights alike at two scales."""
    if difference := first_difference(low, high):
        require_repeatable(run, low, high)
        step, weight = difference
        cause, line = _cause(run, low, high, step, weight)
        return unequal(cause, low, high, step, weight, line)
    if high.error:
        raise NotShown.of(high)
    pairs = _comparable(low, high)
    if shown := sum(one.trains and one.scale != other.scale for one, other in pairs):
        return shown
    raise NotShown(
        "no step moved a weight at two different scales. Let the scaler keep its own scale, and "
        "train for more steps."
    )


def first_difference(one: Trace, other: Trace) -> tuple[int, int] | None:
    """The step and the weight."""
    for ours, theirs in _comparable(one, other):
        for weight, digest in ours.after.items():
            if theirs.after.get(weight) != digest:
                return ours.number, weight
    shorter, longer = sorted((one, other), key=lambda trace: len(trace.steps))
    has_returned = not shorter.was_stopped and not shorter.error
    if has_returned and len(_comparable(one, other)) == len(shorter.steps):
        for step in longer.steps[len(shorter.steps) :]:  # that the other run did not take
            if step.moved:
                return step.number, min(step.moved)
    return None


def require_repeatable(run: Run, *traces: Trace) -> None:
    """Asked only when two runs differ. If they agree, they have shown it already."""
    for trace in traces:
        if difference := first_difference(trace, run(trace.plan)):
            step, weight = difference
            name = trace.names.get(weight, "a weight")
            raise NotShown(
                f"the loop is not repeatable: two runs alike differ in {name} after step {step}. "
                "Make the model, the optimizer and the data inside the function, and seed any "
                "generator of your own."
            )


def unequal(cause: str, one: Trace, other: Trace, step: int, weight: int, line: Line) -> Fault:
    name = (one.names | other.names)[weight]
    scales = (f"{trace.steps[:step][-1].scale:g}" for trace in (one, other))
    seen = f"After step {step}, {name} differs between runs at the scales {' and '.join(scales)}."
    return fault(cause, step, seen, tensor=name, line=line)


def _comparable(one: Trace, other: Trace) -> list[tuple[Step, Step]]:
    """A ceiling or a floor can put the scales at a distance that is no power of two."""

    def is_exact(pair: tuple[Step, Step]) -> bool:
        return all(
            math.frexp(ours.scale)[0] == math.frexp(theirs.scale)[0]
            and max(ours.scale, theirs.scale) <= _LARGEST_SCALE
            for ours, theirs in zip(pair[0].scalings, pair[1].scalings, strict=False)
        )

    return list(takewhile(is_exact, zip(one.steps, other.steps, strict=False)))


def _cause(run: Run, low: Trace, high: Trace, number: int, weight: int) -> tuple[str, Line]:
    if low.has_float16_gradients:
        raise NotShown(
            "gradients pass through float16 even with autocast off, so the scale does change them. "
            "Give the loop float32 data and weights."
        )
    followed = (run(replace(trace.plan, steps=number, follow=weight)) for trace in (high, low))
    for touches in zip_longest(*(trace.touches for trace in followed)):
        if touches[0] != touches[1]:
            # Clipping may leave the gradient of one run alone, which then has no such touch.
            touch = min(filter(None, touches), key=lambda touch: touch.kind == "backward")
            break
    else:
        touch = None
    step = high.steps[:number][-1]
    bypasses = [d for d in step.direct_steps if weight in d.weights - step.inspected]
    if bypasses:
        return "gradients-are-never-unscaled", bypasses[0].line
    return (_CAUSES[touch.kind], touch.line) if touch else ("scale-reaches-the-weights", None)
