"""These are the faults that a loop can have, each with the law that it breaks and the fix."""

from typing import Self

from parity_tests.loop.recording import Line, Recording
from parity_tests.loop.report import Fault

SCALE = "The scale changes nothing"
OVERFLOW = "An overflow leaves no trace"
NUMBERS = "The numbers fit into 16 bits"
RANKS = "Ranks stay together"

CAUSES = {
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
    "update-comes-too-early": (
        SCALE,
        "update() may change the scale, and gradients from before it are then divided wrongly. "
        "Call scaler.step() for every optimizer that has gradients, and then update() once. Give "
        "an optimizer that steps less often a scaler of its own.",
    ),
    "update-is-skipped": (
        OVERFLOW,
        "Call scaler.update() in every iteration that calls unscale_() or step(), also when a "
        "guard skips the step. When accumulating, call these three only once all gradients are in.",
    ),
    "float16-without-a-scaler": (
        OVERFLOW,
        "In float16, small gradients vanish and large ones overflow. Use an enabled GradScaler, "
        "with scaler.scale(loss).backward(), scaler.step(optimizer) and scaler.update(), or use "
        "bfloat16.",
    ),
    "step-bypasses-the-scaler": (
        OVERFLOW,
        "Only the scaler skips a step that overflowed. Call scaler.step(optimizer) and then "
        "scaler.update() in the place of optimizer.step(), also after unscale_().",
    ),
    "overflow-is-hidden": (
        OVERFLOW,
        "The inf and NaN were gone before the scaler looked. Do not replace, clamp or clear "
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
    "refused-on-cuda": (
        NUMBERS,
        "A sigmoid in 16 bits rounds to 0 or 1, where this loss has no usable gradient. Leave out "
        "the sigmoid, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss.",
    ),
    "raises-only-in-16-bits": (
        NUMBERS,
        "Keep the weights in float32. Take a mask's value from torch.finfo(x.dtype).min, and "
        "compute what needs float32 in a region with enabled=False. Let the loop go on after an "
        "overflow.",
    ),
    "loss-is-not-finite": (
        NUMBERS,
        "Compute the part that makes the inf or NaN in float32, or train in bfloat16. No scale "
        "can mend a forward pass.",
    ),
    "evaluation-is-not-finite": (
        NUMBERS,
        "Compute the part that makes the inf or NaN in float32, or evaluate outside the region.",
    ),
    "gradients-are-not-finite": (
        NUMBERS,
        "A lower scale cannot mend this. Compute that part in float32, or train in bfloat16.",
    ),
    "too-many-steps-are-skipped": (
        NUMBERS,
        "If the scale was still falling, train for more steps or lower init_scale. If it keeps "
        "growing back, raise growth_interval. If the loss is NaN in float32 too, check the data.",
    ),
    "weight-gets-no-gradient": (
        NUMBERS,
        "autocast keeps its casts of the weights until the outermost region ends, and one made "
        "under no_grad passes no gradient on. Give that pass a region of its own, or call "
        "torch.clear_autocast_cache() after it.",
    ),
    "gradients-underflow": (
        NUMBERS,
        "float16 holds nothing below 6e-08. Scale the loss with an enabled GradScaler whose scale "
        "can grow, do not shrink the loss by a tiny factor, or train in bfloat16.",
    ),
    "updates-vanish": (
        NUMBERS,
        "An update below half the gap between two 16-bit numbers is rounded away. Keep the weights "
        "in float32 and leave the casts to autocast, or use an optimizer with master weights, "
        "Kahan summation or stochastic rounding.",
    ),
    "ranks-hang": (
        RANKS,
        "Every rank must make the same backward passes and collective calls. Leave the skipping to "
        "scaler.step(), or all-reduce the flag that decides it, so that all ranks skip together.",
    ),
    "ranks-part": (
        RANKS,
        "One rank skips a step that another takes. Sum the gradients over the ranks before the "
        "scaler looks at them, and all-reduce any flag of your own that skips a step.",
    ),
    "buffer-is-not-finite": (
        "Buffers stay finite",
        "The scaler skips the optimizer's step, but cannot undo what the forward pass wrote. Keep "
        "inf and NaN out of that layer's input: check the data, or run the layers before it in "
        "float32.",
    ),
}


def fault(
    cause: str, step: int, seen: str, *, tensor: str | None = None, line: Line = None
) -> Fault:
    law, fix = CAUSES[cause]
    return Fault(law, cause, step, tensor, seen, line, fix)


class NotShown(Exception):
    """A law could not be tried. The message names the cause and the fix."""

    @classmethod
    def of(cls, failed: Recording) -> Self:
        """Its message is one line, and then the traceback and the end of the loop's output."""
        assert failed.error
        lines = [f"the loop {failed.error.what} (in the run {failed.conditions})"]
        if failed.conditions.overflow:
            lines.append(
                "Overflows are normal in float16, so a loop must go on after one. If it clips "
                "gradients, pass error_if_nonfinite=False."
            )
        return cls("\n".join([*lines, failed.error.details]).rstrip())
