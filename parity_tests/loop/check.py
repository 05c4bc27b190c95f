"""This runs a loop as written and then under each law, and makes the report."""

import itertools
import time
from collections.abc import Iterator
from functools import cache, partial

import torch

from parity_tests.errors import CouldNotRun
from parity_tests.loop.faults import NotShown, fault
from parity_tests.loop.laws import numbers, overflow, ranks, scale
from parity_tests.loop.laws import written as as_written
from parity_tests.loop.recording import Conditions, Progress, Recording, RerunAll
from parity_tests.loop.report import Fault, LoopReport, Point
from parity_tests.loop.runs import record
from parity_tests.loop.sandbox import Sandbox
from parity_tests.loop.subject import Loop
from parity_tests.output.text import count

_FEWEST_STEPS = 3
_MOST_STEPS, _MOST_SECONDS = 5000, 120  # without --steps, a loop is expected to end within these
_STEPS_OF_AN_ENDLESS_LOOP = 100
_LEAVE_THE_NUMBERS_OPEN = ("buffer-is-not-finite", "float16-without-a-scaler")
_LOW, _HIGH = 2.0**2, 2.0**16


def apply_laws(loop: Loop, progress: Progress) -> LoopReport:
    started = time.monotonic()
    import torch._dynamo  # noqa: F401  # every optimizer needs it, so it is imported before the forks

    with Sandbox() as sandbox:
        check = _Check(loop, cache(partial(record, sandbox, loop, progress, itertools.count(1))))
        try:
            check.apply_laws()
        except NotShown as why:
            check.report.not_shown = str(why)
    check.report.seconds = time.monotonic() - started
    return check.report


class _Check:
    def __init__(self, loop: Loop, run: RerunAll) -> None:
        self.report = LoopReport(loop.name, str(torch.__version__))
        self._loop, self._record = loop, run
        self._process = 0  # the one that is being judged, among those that train
        seconds = None if loop.steps else _MOST_SECONDS
        conditions = Conditions(loop.steps or _MOST_STEPS, seconds=seconds)
        self._written = run(conditions)
        if self._written[0].ranks == 1 and self._written[0].on_stand_in and not loop.ranks:
            # A script that starts a rank for each GPU shows its faults only with two.
            on_two = run(conditions._replace(cards=2))
            is_usable = all(not each.error or each.error.is_between_ranks for each in on_two)
            if is_usable and on_two[0].ranks > 1 and len(on_two[0].steps) >= _FEWEST_STEPS:
                self._written = on_two
        steps = max(len(each.steps) for each in self._written)
        self._is_endless = not loop.steps and any(each.was_stopped for each in self._written)
        self._steps = loop.steps or _MOST_STEPS
        if self._is_endless:
            self._steps = max(min(steps, _STEPS_OF_AN_ENDLESS_LOOP), 1)
        elif any(each.error for each in self._written):
            self._steps = steps + _FEWEST_STEPS

    def apply_laws(self) -> None:
        report, first = self.report, self._written[0]
        report.has_scaler, report.dtypes = first.has_scaled, sorted(first.dtypes)
        report.history = [Point(s.number, s.scale, s.overflowed) for s in first.steps]
        if any(each.on_stand_in for each in self._written):
            report.tried.append("run on a stand-in for the GPU, so these are not CUDA's bits")
        self._take_first(ranks.hang(self._written))
        # A rank whose loss is NaN spoils the gradients of all, and only it can show the cause.
        for process, written in sorted(enumerate(self._written), key=_has_finite_losses):
            if not report.faults:
                self._process, tried = process, len(report.tried)
                self._judge(written)
                if process:  # the first speaks for all
                    del report.tried[tried:]
        if not report.faults and first.ranks > 1:
            clean = self._run_all(Conditions(self._steps, _LOW))
            self._take_first(ranks.check(self._run_all, clean, report))
        if not report.faults:
            self._require_enough(first)

    def _run_all(self, conditions: Conditions) -> list[Recording]:
        cards = self._written[0].conditions.cards
        return self._record(conditions._replace(has_scaler=self.report.has_scaler, cards=cards))

    def _run(self, conditions: Conditions) -> Recording:
        recordings = self._run_all(conditions)
        self._take_first(ranks.hang(recordings))
        if self._process < len(recordings):
            return recordings[self._process]
        if recordings[0].error:
            raise NotShown.of(recordings[0])
        raise NotShown(f"fewer processes train in the run {conditions} than as written.")

    def _judge(self, written: Recording) -> None:
        for found in as_written.check(written):
            self.report.add(found, self._loop.allow)
        if written.error:
            self._explain_the_error(written)
            return
        if len(written.steps) < _FEWEST_STEPS and written.has_region and not written.was_stopped:
            # A guard may have dropped the other steps.
            self._judge_numbers(written, self._run(Conditions(_FEWEST_STEPS, _LOW)))
            if self.report.faults:
                return
        _require_steps(written)
        wide = self._run(Conditions(self._steps, _LOW, finds_averages=not written.has_scaled))
        _require_steps(wide)
        _require_training(wide)
        if written.has_scaled:
            self._try_the_scaler(wide)
        elif "float16" in written.dtypes:
            self._take_first(overflow.check_without_a_scaler(self._run, wide))
        else:
            self.report.tried.append(f"{count(len(written.steps), 'step')} compared with float32")
            self.report.note(as_written.averages(wide))
        if not self.report.faults and sum(step.trains for step in wide.steps) == 1:
            raise NotShown(
                "the loop takes too few steps: only one moves a weight, even in float32. Train for "
                "more steps, or at a lower rate if the others overflow."
            )
        # A loop that breaks another law has wrong numbers for that reason.
        if all(found.cause in _LEAVE_THE_NUMBERS_OPEN for found in self.report.faults):
            self._judge_numbers(written, wide)

    def _judge_numbers(self, written: Recording, wide: Recording) -> None:
        for found in numbers.check(self._run, written, wide, self.report):
            self.report.add(found, self._loop.allow)

    def _try_the_scaler(self, low: Recording) -> None:
        high = self._run(Conditions(self._steps, _HIGH, staggered=True))
        if broken := scale.check(self._run, low, high):
            self.report.add(broken, self._loop.allow)
            if self.report.is_allowed(broken):
                self.report.tried.append(f"two scales compared only up to step {broken.step}")
        else:
            compared = count(scale.require_steps_compared(low, high), "step")
            self.report.tried.append(f"{compared} of {len(low.steps)} compared at two scales")
        overflows = overflow.Overflows(self._run, low)
        if self._take_first(overflows.check(compare_backoffs=not broken)):
            self.report.tried += overflows.summary()
            self.report.note(
                note for each in overflows.trials for note in as_written.averages(each)
            )

    def _take_first(self, faults: Iterator[Fault]) -> bool:
        """Returns whether the law was tried to its end. Later faults may follow from the first."""
        allowed = None
        try:
            for found in faults:
                self.report.add(found, self._loop.allow)
                if not self.report.is_allowed(found):
                    return False
                allowed = found
        except NotShown:
            if not allowed:
                raise
            self.report.tried.append(f"'{allowed.law}' was not tried beyond {allowed.cause}")
            return False
        return True

    def _explain_the_error(self, written: Recording) -> None:
        """An error that only 16 bits bring about is a fault. Any other leaves no verdict."""
        error, step = written.error, len(written.steps) + 1
        assert error
        is_mixed = written.has_region or bool(written.dtypes)
        if not self.report.faults and is_mixed and not error.is_hang:
            wide = self._run(Conditions(self._steps, _LOW))
            gets_past = len(wide.steps) >= step and (not wide.error or len(wide.steps) > step)
            if gets_past and self._run(written.conditions._replace(is_repeat=True)).error:
                seen = f"As written, the loop {error.what}\nIn float32, it does not."
                raises = fault("raises-only-in-16-bits", step, seen, line=error.line)
                found = next(numbers.check(self._run, written, wide, self.report), raises)
                self.report.add(found, self._loop.allow)
        if not self.report.faults:
            raise CouldNotRun(f"No verdict: {NotShown.of(written)}")
        raise NotShown.of(written)

    def _require_enough(self, written: Recording) -> None:
        steps, tried = written.steps, self.report.tried
        if step := next((step for step in steps if step.non_finite), None):
            raise NotShown(
                f"as written, {written.names[step.non_finite[0]]} is inf or NaN after step "
                f"{step.number}. Make the loop train first, for example with a lower rate."
            )
        if self._is_endless and self._loop.is_script:
            raise NotShown(
                f"the script had not ended after {count(len(steps), 'step')}, and its first "
                f"{self._steps} show no fault. Say how many are enough, as with --steps 50."
            )
        if written.was_stopped:
            tried.append(f"stopped after step {min(len(steps), self._steps)}")
        if written.ranks == 1:
            tried.append("only one rank ran, so --ranks 2 may show more")
        if not written.dtypes:
            if self._loop.is_script:
                raise NotShown(_NO_MIXED_PRECISION)
            tried.append("nothing ran in 16 bits")
        inspected = frozenset().union(*(step.inspected for step in steps))
        direct = (direct.weights for step in steps for direct in step.direct_steps)
        unscaled = sorted(set().union(*(step.moved for step in steps), *direct) - inspected)
        if unscaled and written.has_scaled:
            tried.append(f"trained without the scaler: {written.some(unscaled)}")


_NO_MIXED_PRECISION = (
    "the loop uses no mixed precision: no gradient passes through float16 or bfloat16. Give it "
    "the argument that turns that on, such as --amp."
)


def _has_finite_losses(process: tuple[int, Recording]) -> bool:
    return all(step.has_finite_losses for step in process[1].steps)


def _require_steps(recording: Recording) -> None:
    if recording.error:
        raise NotShown.of(recording)
    if not recording.steps:
        raise NotShown(
            "the loop never takes a step: no backward pass is followed by the step of a torch "
            "optimizer, and by update() if there is a scaler. Give it arguments that make it train."
            + recording.output
        )
    if not recording.has_scaled and not recording.dtypes and not recording.conditions.scale:
        raise NotShown(_NO_MIXED_PRECISION)
    if len(recording.steps) < _FEWEST_STEPS:
        raise NotShown(
            f"the loop takes too few steps: {len(recording.steps)} in the run "
            f"{recording.conditions}. It needs at least {_FEWEST_STEPS}."
        )


def _require_training(wide: Recording) -> None:
    if not any(step.trains for step in wide.steps):
        raise NotShown(
            "every step overflows even in float32. Look for inf or NaN in the loss and the data."
            if all(step.overflowed for step in wide.steps)
            else "no weight ever moves. Give the optimizer the model's weights and a rate above 0."
        )
