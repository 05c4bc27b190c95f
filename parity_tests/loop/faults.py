"""These are the faults that a loop can have, each with the law that it breaks and the fix."""

import traceback
from pathlib import Path
from typing import Self

from parity_tests.loop.recording import Line, Recording
from parity_tests.loop.report import Fault

_OURS = f"{Path(__file__).parents[1]}/"
SCALE = "The scale changes nothing"
OVERFLOW = "An overflow leaves no trace"

_CAUSES = {
    "scaled-gradients-are-changed": (
        SCALE,
        "This changes gradients while they are still scaled. Call scaler.unscale_(optimizer) "
        "before clipping them or adding decay or noise, and leave the unscaling to the scaler.",
    ),
    "gradients-are-unscaled-twice": (
        SCALE,
        "This changes gradients by the scale after they were unscaled. scaler.unscale_(optimizer) "
        "has divided by it already, so remove the second division.",
    ),
    "loss-is-not-scaled-once": (
        SCALE,
        "The gradients from this backward pass are not in proportion to the scale. Pass the whole "
        "loss through scaler.scale() exactly once. For a penalty on gradients, divide those by "
        "scaler.get_scale() before computing it.",
    ),
    "gradients-are-left-over": (
        SCALE,
        "Scaled gradients are added here to those of an earlier step, which have another scale. "
        "Call optimizer.zero_grad() after each step, and when accumulating, call unscale_() and "
        "update() only once all gradients are in.",
    ),
    "gradients-are-never-unscaled": (
        SCALE,
        "This step uses gradients that are still scaled. Call scaler.step(optimizer) and then "
        "scaler.update() in the place of optimizer.step().",
    ),
    "scale-is-out-of-date": (
        SCALE,
        "The loop goes on using a scale that it read before the backoff. Call scaler.get_scale() "
        "anew in every step.",
    ),
    "scale-reaches-the-weights": (
        SCALE,
        "Look for a rate, a threshold or an update by hand that is computed from the scale, the "
        "scaled loss or scaled gradients. Read gradients only after scaler.unscale_(optimizer).",
    ),
    "step-bypasses-the-scaler": (
        OVERFLOW,
        "Only the scaler skips a step that overflowed. Call scaler.step(optimizer) and then "
        "scaler.update() in the place of optimizer.step(), also after unscale_().",
    ),
    "overflow-is-hidden": (
        OVERFLOW,
        "The inf and NaN were gone before the scaler looked here. Do not replace, clamp or clear "
        "them, or skip the step yourself: scaler.step() skips it, and scaler.update() backs off.",
    ),
    "skipped-step-changes-weights": (
        OVERFLOW,
        "Something besides the optimizer changes it, such as decay by hand. Leave that to the "
        "optimizer, or do it only if scaler.get_scale() did not fall in update().",
    ),
    "scale-is-pinned": (
        OVERFLOW,
        "A scale that is too high must be able to fall, or every step is skipped. Call "
        "scaler.update() with no argument after every step, and do not set the scale yourself.",
    ),
    "scaler-is-made-anew": (
        OVERFLOW,
        "Make the scaler once, before the first epoch. To resume, give the new one the old one's "
        "state with load_state_dict().",
    ),
    "overflow-lingers": (
        OVERFLOW,
        "Something keeps the inf or NaN. Call optimizer.zero_grad() after a skipped step too, and "
        "keep its gradients out of running statistics.",
    ),
    "step-in-a-caching-region": (
        "No step is taken inside a caching region",
        "autocast keeps its casts of the weights until the outermost region ends, even a disabled "
        "one, so a forward pass in it goes on using the old weights. Put only the forward pass and "
        "the loss in the region.",
    ),
    "buffer-is-not-finite": (
        "Buffers stay finite",
        "The scaler skips the optimizer's step, but cannot undo what the forward pass wrote. Keep "
        "inf and NaN out of that layer's input: check the data, or run the layers before it in "
        "float32.",
    ),
}


class Broken(Exception):
    """The loop breaks a law."""

    def __init__(
        self, cause: str, step: int, seen: str, *, tensor: str | None = None, line: Line = None
    ) -> None:
        law, fix = _CAUSES[cause]
        self.fault = Fault(law, cause, step, tensor, seen, line, fix)


class NotShown(Exception):
    """A law could not be tried. The message names the cause and the fix."""

    @classmethod
    def of(cls, crashed: Recording) -> Self:
        """Its message is one line, and then the traceback without our frames."""
        assert crashed.error
        whole = traceback.TracebackException.from_exception(crashed.error)
        whole.stack[:] = (frame for frame in whole.stack if not frame.filename.startswith(_OURS))
        what = next(whole.format_exception_only()).splitlines()[0]
        lines = [f"the loop raised {what} (in the run {crashed.conditions})\n", *whole.format()]
        if crashed.conditions.overflow:
            lines.append(
                "Overflows are normal in float16, so a loop must go on after one. If it clips "
                "gradients, pass error_if_nonfinite=False."
            )
        return cls("".join(lines).rstrip())
