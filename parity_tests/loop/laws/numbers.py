"""The numbers fit into 16 bits: the loop trains as written as it does in float32.

The two runs only give suspicions. One rerun then looks at every operator in the suspected steps.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from parity_tests.loop.faults import NotShown, fault
from parity_tests.loop.numbers.seen import Culprit, Kind, Numbers, Traces
from parity_tests.loop.numbers.suspicions import Suspicions
from parity_tests.loop.numbers.updates import MOST_UNMOVED
from parity_tests.loop.numbers.wording import describe, fix_for
from parity_tests.loop.recording import Conditions, Recording, Rerun
from parity_tests.loop.report import Fault, LoopReport
from parity_tests.output.text import count

_LIMIT = 65504


def check(run: Rerun, written: Recording, wide: Recording, report: LoopReport) -> Iterator[Fault]:
    """`wide` is the same loop in float32. `written` may have raised where that one did not."""
    numbers = written.numbers
    for module, value in numbers.largest.items():
        report.room[numbers.name(module)] = max(value, report.room.get(numbers.name(module), 0))
    suspicions = Suspicions(written, wide)
    steps = suspicions.steps()
    examined = run(Conditions(max(steps), examined=steps)) if steps else written
    judge = _Judge(suspicions, examined)
    kinds = [judge.not_finite(), judge.no_gradient(), judge.evaluation()]
    if not written.error:  # these others do not explain an error
        kinds += [judge.skips(), judge.underflow(), _vanishing_updates(written, report)]
    # Each brings about the later ones, so those are only of interest if it is allowed.
    for faults in kinds:
        if found := min(faults, key=lambda found: found.step, default=None):
            yield found
            if not report.is_allowed(found):
                return
    if skipped := sum(step.overflowed for step in written.steps):
        report.tried.append(f"{skipped} of {len(written.steps)} steps skipped as written")
    has_room = not (numbers.has_overflowed or any(judge.not_finite()) or any(judge.evaluation()))
    if "float16" in written.dtypes and has_room and not written.error:
        report.tried += _room(numbers)


class _Judge:
    def __init__(self, suspicions: Suspicions, examined: Recording) -> None:
        self._suspicions, self._numbers = suspicions, examined.numbers
        self._written, self._wide = suspicions.written, suspicions.wide

    def not_finite(self) -> Iterator[Fault]:
        suspicions = self._suspicions
        if step := suspicions.spoilt_loss:
            seen = f"In step {step}, the loss is inf or NaN, although in float32 it is finite."
            yield self._blame("loss-is-not-finite", step, seen, self._traces(step).loss)
        for step in suspicions.hidden_losses:
            if culprit := self._traces(step).loss or self._traces(step).tested:
                seen = (
                    f"In step {step}, the loop meets an inf or a NaN, and does not train on that "
                    "batch. In float32, it does."
                )
                yield self._blame("loss-is-not-finite", step, seen, culprit)
        for step, scale in suspicions.spoilt_gradients.items():
            culprit = self._traces(step).gradient
            if scale <= 1 or (culprit and _is_so_at_any_scale(culprit)):
                seen = (
                    f"In step {step}, gradients are inf or NaN at a scale of {scale:g}, although "
                    "in float32 they are finite."
                )
                yield self._blame("gradients-are-not-finite", step, seen, culprit)

    def evaluation(self) -> Iterator[Fault]:
        number, step = self._suspicions.spoilt_evaluation
        culprit = self._traces(step).evaluations.get(number)
        # If float32 spoils others, the two runs may only have counted them differently.
        if culprit or (number and not self._wide.numbers.spoilt_evaluations):
            seen = (
                f"After step {step - 1}, an evaluation gives inf or NaN, although in float32 it is "
                "finite."
            )
            yield self._blame("evaluation-is-not-finite", step - 1, seen, culprit)

    def no_gradient(self) -> Iterator[Fault]:
        for step, traces in self._numbers.traces.items():
            trained = self._wide.steps[step - 1 : step]
            weights = sorted(w for w in traces.cut_off for s in trained if w in s.with_gradient)
            if weights:
                seen = (
                    f"In step {step}, all or a part of the gradient of {self._wide.some(weights)} "
                    "is lost, since this pass without gradients comes first in the same region."
                )
                name, line = self._wide.names[weights[0]], traces.cut_off[weights[0]]
                yield fault("weight-gets-no-gradient", step, seen, tensor=name, line=line)
        if weights := self._suspicions.never_reached:
            last = len(self._written.steps)
            seen = (
                f"In float32, every step has a gradient for {self._wide.some(weights)}. As "
                "written, none has. Look for a branch on the dtype, or for a pass under no_grad."
            )
            yield fault("weight-gets-no-gradient", last, seen, tensor=self._wide.names[weights[0]])

    def skips(self) -> Iterator[Fault]:
        steps, cause = self._written.steps, "too-many-steps-are-skipped"
        if skips := self._suspicions.needless_skips:
            step = steps[skips[-1] - 1]
            seen = f"{len(skips)} of {len(steps)} steps are skipped, beside the first backoffs."
        elif not self._suspicions.skips_every_step:
            return
        elif self._written.was_stopped:
            raise NotShown(
                f"as written, all {count(len(steps), 'step')} are skipped, and the scale is still "
                "falling. Raise --steps."
            )
        else:
            step, seen = steps[-1], f"The loop ends after {len(steps)} steps, and has skipped all."
        seen += f" Step {step.number} has a scale of {step.scale:g}."
        found = self._blame(cause, step.number, seen, self._traces(step.number).gradient)
        yield replace(found, fix=fault(cause, step.number, seen).fix)

    def underflow(self) -> Iterator[Fault]:
        step, suspects = self._suspicions.underflows
        zeros = self._traces(step).zeros
        if weights := [weight for weight in suspects if weight in zeros]:
            largest = self._wide.steps[step - 1].gradients[weights[0]].largest
            seen = (
                f"In every step, the gradient of {self._wide.some(weights)} is 0 in nine tenths or "
                f"more of the values that are not in float32. There it reaches {largest:.3g}."
            )
            culprit, name = zeros[weights[0]], self._wide.names[weights[0]]
            found = self._blame("gradients-underflow", step, seen, culprit)
            if culprit.kind is Kind.UNDERFLOW:  # otherwise an overflow has been divided by
                found = replace(found, fix=fault(found.cause, step, seen).fix)
            yield replace(found, tensor=name)

    def _traces(self, step: int) -> Traces:
        return self._numbers.traces.get(step) or Traces()

    def _blame(self, cause: str, step: int, seen: str, culprit: Culprit | None) -> Fault:
        if not culprit:
            return fault(cause, step, seen)
        seen = f"{seen} {describe(culprit, self._numbers)}"
        return replace(fault(cause, step, seen, line=culprit.site.line), fix=fix_for(culprit))


def _is_so_at_any_scale(culprit: Culprit) -> bool:
    return not culprit.backward or culprit.kind is Kind.ZERO


def _vanishing_updates(written: Recording, report: LoopReport) -> Iterator[Fault]:
    if written.numbers.has_unjudged_updates:
        report.tried.append("updates of 16-bit weights not judged, as the optimizer is not torch's")
    for updates in written.numbers.updates.values():
        if (share := updates.unmoved) <= MOST_UNMOVED:
            continue
        if updates.is_early:
            report.tried.append(
                f"{share:.0%} of the {updates.dtype} weights have not moved yet, too early to judge"
            )
            continue
        name = written.names[updates.weight]
        seen = (
            f"After {count(updates.step, 'step')} at a rate of up to {updates.rate:g}, {share:.0%} "
            f"of the values in {updates.dtype} weights have never moved, although they had a "
            f"gradient. {name} has the most of them."
        )
        yield fault("updates-vanish", updates.step, seen, tensor=name, line=updates.line)


def _room(numbers: Numbers) -> Iterator[str]:
    largest = max(numbers.largest.values(), default=0)
    if 0 < largest <= _LIMIT:
        where = numbers.name_and_class(max(numbers.largest, key=numbers.largest.__getitem__))
        times = _LIMIT / largest
        yield (
            f"room below {_LIMIT:,} for {times:,.{0 if times > 100 else 2}f} times the largest "
            f"value, {largest:,.5g} in {where}"
        )
