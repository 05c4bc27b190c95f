"""This runs a loop as written and then under each law, and makes the report."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from parity_tests.errors import CouldNotRun
from parity_tests.loop.faults import Broken, NotShown
from parity_tests.loop.inside.recorder import record
from parity_tests.loop.laws import overflow as overflow_law
from parity_tests.loop.laws import scale as scale_law
from parity_tests.loop.recording import Conditions, Progress, Recording, Rerun
from parity_tests.loop.report import LoopReport
from parity_tests.output.text import count

_FEWEST_STEPS, _MOST_STEPS = 3, 100
_LOW, _HIGH = 2.0**2, 2.0**16


def check_loop(function: Callable[[], object]) -> LoopReport:
    """Runs `function` several times in this process, and holds its training loop to the laws.

    It takes no arguments, trains for some steps, and may return its model. If it raises when run
    as written, this raises `CouldNotRun`.
    """
    if not callable(function) or isinstance(function, torch.nn.Module):
        raise CouldNotRun(
            f"check_loop takes the function that trains, and not a {type(function).__name__}. "
            "Write check_loop(train), without calling it."
        )
    return apply_laws(function, getattr(function, "__name__", "the loop"), lambda where: None)


def apply_laws(function: Callable[[], object], name: str, progress: Progress) -> LoopReport:
    run = partial(record, function, progress)
    report = LoopReport(name, str(torch.__version__))
    written = run(Conditions(_MOST_STEPS))
    if written.error:
        raise CouldNotRun(f"No verdict: {NotShown.of(written)}") from written.error
    try:
        report.faults += (broken.fault for broken in _faults_as_written(written))
        _require_steps(written)
        _try_the_laws(run, report)
        if not report.faults:
            _note_limits(written, report)
    except Broken as broken:
        report.faults.append(broken.fault)
    except NotShown as why:
        report.not_shown = str(why)
    return report


def _require_steps(recording: Recording) -> None:
    if recording.error:
        raise NotShown.of(recording)
    if not recording.has_scaled and recording.has_disabled_scaler:
        raise NotShown(
            "the loop uses no enabled scaler. One for CUDA, which is the default, disables itself "
            'where there is no GPU: write GradScaler("cpu") there.'
        )
    if not recording.has_scaled:
        raise NotShown(
            "the loop uses no enabled scaler: it never calls scale() on a GradScaler of torch or "
            "python_ref. Train in float16, with GradScaler(device) and scaler.scale(loss)."
        )
    if len(recording.steps) < _FEWEST_STEPS:
        raise NotShown(
            f"the loop takes too few steps: {len(recording.steps)} in the run "
            f"{recording.conditions}. It needs at least {_FEWEST_STEPS}, each of which ends with "
            "scaler.update()."
        )


def _faults_as_written(written: Recording) -> Iterator[Broken]:
    # The last step is left out, since a loop may clear the cache by hand as it starts the next.
    if step := next((step for step in written.steps[:-1] if step.in_caching_region), None):
        seen = f"Step {step.number} is taken inside an autocast region that caches weights."
        yield Broken("step-in-a-caching-region", step.number, seen, line=step.in_caching_region[0])
    # Weights that are spoilt spoil the buffers too, and are the cause to report.
    spoilt = next((step.number for step in written.steps if step.non_finite), len(written.steps))
    if buffers := [found for found in written.spoilt_buffers if found[0] <= spoilt]:
        number, name = min(buffers, key=lambda found: found[0])
        seen = f"From step {number} on, {name} holds inf or NaN."
        yield Broken("buffer-is-not-finite", number, seen, tensor=name)


def _try_the_laws(run: Rerun, report: LoopReport) -> None:
    low = run(Conditions(_MOST_STEPS, _LOW))
    high = run(Conditions(_MOST_STEPS, _HIGH, staggered=True))
    _require_steps(low)
    if not any(step.trains for step in low.steps):
        scale_law.require_repeatable(run, low)
        raise NotShown(
            "every step overflows even in float32. Look for inf or NaN in the loss and the data."
            if all(step.overflowed for step in low.steps)
            else "no weight ever moves. Give the optimizer the model's weights and a rate above 0."
        )
    compared = 0
    try:
        compared = scale_law.check(run, low, high)
        report.tried.append(f"{count(compared, 'step')} of {len(low.steps)} compared at two scales")
    except Broken as broken:  # the other law is tried all the same
        report.faults.append(broken.fault)
    _note_trials(overflow_law.check(run, low, compare_backoffs=compared > 0), report)
    if sum(step.trains for step in low.steps) == 1:
        raise NotShown(
            "the loop takes too few steps: only one moves a weight, even in float32. Train for "
            "more steps, or at a lower rate if the others overflow."
        )


def _note_trials(trials: list[Recording], report: LoopReport) -> None:
    steps = [overflow_law.injected(trial)[0] for trial in trials]
    numbers = " and ".join(map(str, sorted({step.number for step in steps})))
    stopped = ", then stopped" if trials[0].was_stopped else ""
    report.tried.append(
        f"overflow injected at step {numbers}, watched up to step {len(trials[0].steps)}{stopped}"
    )
    if step := next((step for step in steps if step.schedulers), None):
        where = f", at {step.schedulers[0]}" if step.schedulers[0] else ""
        report.notes.append(
            f"The scheduler moves on at step {step.number}, which was skipped{where}. torch's own "
            "recipe does so too. To avoid it, step it only if scaler.get_scale() did not fall."
        )


def _note_limits(written: Recording, report: LoopReport) -> None:
    steps = written.steps
    if written.was_stopped:
        report.tried.append(f"other runs stopped after step {len(steps)}")
    inspected = frozenset().union(*(step.inspected for step in steps))
    if unscaled := sorted(set().union(*(step.moved for step in steps)) - inspected):
        more = f" and {len(unscaled) - 1} more" if unscaled[1:] else ""
        report.tried.append(f"trained without the scaler: {written.names[unscaled[0]]}{more}")
    if step := next((step for step in steps if step.non_finite), None):
        raise NotShown(
            f"as written, {written.names[step.non_finite[0]]} is inf or NaN after step "
            f"{step.number}. Make the loop train first, for example with a lower rate."
        )
    if all(step.overflowed for step in steps):
        if steps[-1].scale < 1:
            raise NotShown(
                "as written, every step is skipped, even at a scale below 1. Look for inf or NaN "
                "in the forward pass under autocast."
            )
        report.tried.append("as written, every step is skipped, so only runs in float32 trained")
