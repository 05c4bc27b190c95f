"""These faults show in the run as written, with nothing injected."""

from collections.abc import Iterator

from parity_tests.loop.faults import fault
from parity_tests.loop.laws.overflow import skipped_update
from parity_tests.loop.recording import Recording
from parity_tests.loop.report import Fault


def check(written: Recording) -> Iterator[Fault]:
    yield from skipped_update(written)
    if event := written.refused_on_cuda:
        seen = "CUDA refuses binary_cross_entropy, and so BCELoss, in an autocast region."
        yield fault("refused-on-cuda", event.step, seen, line=event.line)
    if written.has_scaled and (event := written.unscaled_float16):
        seen = "The gradients of this step pass through float16, but their loss is not scaled."
        yield fault("float16-without-a-scaler", event.step, seen, line=event.line)
    if step := next((step for step in written.steps if step.early_updates), None):
        seen = f"In step {step.number}, the scaler unscales gradients from before this update()."
        yield fault("update-comes-too-early", step.number, seen, line=step.early_updates[0])
    # A loop that clears the cache by hand as it starts a step leaves it full after the last one.
    steps = written.steps[:-1] if written.clears_cache_by_hand else written.steps
    if step := next((step for step in steps if step.in_caching_region), None):
        seen = f"Step {step.number} is taken inside an autocast region that caches weights."
        yield fault("step-in-a-caching-region", step.number, seen, line=step.in_caching_region[0])
    # Weights that are spoilt spoil the buffers too, and are the cause to report.
    spoilt = next((step.number for step in written.steps if step.non_finite), len(written.steps))
    if buffers := [found for found in written.spoilt_buffers if found[0] <= spoilt]:
        number, name = min(buffers, key=lambda found: found[0])
        seen = f"From step {number} on, {name} holds inf or NaN."
        yield fault("buffer-is-not-finite", number, seen, tensor=name)


def averages(recording: Recording) -> Iterator[str]:
    """Yields notes and no faults, since the weights themselves train as they should."""
    for step in recording.steps:
        for line, times in step.averages.items():
            if 1 < times >= len(step.scalings) > 1:
                yield (
                    f"The moving average at {line} moves at each accumulated batch, so it forgets "
                    "faster than its decay says. Move it once after each step."
                )
            if step.overflowed:
                yield (
                    f"The moving average at {line} moves in a skipped step too. To avoid that, "
                    "move it only if scaler.get_scale() did not fall in update()."
                )
