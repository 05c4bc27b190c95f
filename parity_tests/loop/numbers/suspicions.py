"""This holds a run as written against the same run in float32, to find the steps that are amiss."""

import math
from functools import cached_property
from itertools import dropwhile, takewhile

from parity_tests.loop.recording import RecordedStep, Recording

_FEWEST_SKIPS, _MOST_SKIPPED = 3, 1 / 3
_FEWEST_STEPS = 3  # in which a weight must lack a gradient; one that starts at 0 may do so in two
_MOST_OF_A_KIND = 4  # of the steps that are examined on a slight suspicion
_MOST_KEPT = 0.1  # of the values that are not 0 in float32
# A gradient matters if it is above Adam's usual eps, or not far below the largest in the model.
_MATTERS, _MATTERS_BESIDE_THE_LARGEST = 1e-8, 1e-3


class Suspicions:
    def __init__(self, written: Recording, wide: Recording) -> None:
        self.written, self.wide = written, wide
        # Once a loop has dropped a batch, its steps are no longer those of the other run.
        pairs = zip(written.steps, wide.steps, strict=False)
        self._pairs = list(takewhile(lambda pair: _shape(pair[0]) == _shape(pair[1]), pairs))

    def steps(self) -> frozenset[int]:
        """Returns those in which to look at every operator."""
        steps = {self.spoilt_loss, *self.hidden_losses, *self.spoilt_gradients, self.underflows[0]}
        steps |= {*self.written.numbers.may_reuse_casts.values(), *self.needless_skips[-1:]}
        steps.add(self.spoilt_evaluation[1])
        spoilt = next((step.number for step in self.written.steps if step.non_finite), 0)
        if spoilt + 1 in steps:  # the optimizer has spoilt the weights
            steps.add(spoilt)
        return frozenset(steps - {0})

    @cached_property
    def spoilt_loss(self) -> int:
        """This is the number of the first such step, or 0."""
        spoilt = (ours for ours, wide in self._pairs if wide.has_finite_losses)
        return next((step.number for step in spoilt if not step.has_finite_losses), 0)

    @cached_property
    def spoilt_evaluation(self) -> tuple[int, int]:
        """These are the numbers of the first such evaluation and of the step after it, or 0."""
        wide = self.wide.numbers.spoilt_evaluations
        for number, step in self.written.numbers.spoilt_evaluations.items():
            if number not in wide and step <= len(self.wide.steps) + 1:
                return number, step
        return 0, 0

    @cached_property
    def hidden_losses(self) -> list[int]:
        """In these steps, the loop may have dropped a batch, replaced its loss or ended."""
        written, parting = self.written, len(self._pairs) + 1
        if written.steps and not any(step.passes for step in written.steps):
            # Without modules, a dropped batch shows only in that the loop has fewer steps.
            is_short = len(written.steps) < len(self.wide.steps) and not written.was_stopped
            return list(range(1, len(written.steps) + 2)) if is_short else []
        emptied = [ours.number for ours, wide in self._pairs if _is_emptied(ours, wide)]
        del emptied[_MOST_OF_A_KIND:]
        has_parted = parting <= len(written.steps) or not written.was_stopped
        return emptied + ([parting] if has_parted and parting <= len(self.wide.steps) else [])

    @cached_property
    def spoilt_gradients(self) -> dict[int, float]:
        """These are the steps in which a lower scale may not help, each with its scale."""
        spoilt = {
            ours.number: ours.scale
            for ours, wide in self._pairs
            if ours.has_finite_losses and _is_finite(wide) and not _is_finite(ours)
        }
        steps = [step for step, scale in spoilt.items() if scale <= 1][:1]
        steps += [self.written.numbers.spoilt_output or 0, *self.needless_skips[-1:]]
        # The scale had been found before these, so they may have another cause.
        trained = dropwhile(lambda step: not step.trains, self.written.steps)
        late = [step.number for step in trained if step.number in spoilt]
        steps += [*self._last_backoffs, *late[:_MOST_OF_A_KIND], *late[-1:]]
        return {step: spoilt[step] for step in steps if step in spoilt}

    @cached_property
    def _last_backoffs(self) -> list[int]:
        """A loop that ends while it skips step after step may never get out of that."""
        last = self.written.steps[-_FEWEST_SKIPS:]
        return [last[-1].number] if last and all(step.overflowed for step in last) else []

    @cached_property
    def skips_every_step(self) -> bool:
        steps = self.written.steps
        return len(steps) >= _FEWEST_SKIPS and all(step.overflowed for step in steps)

    @cached_property
    def needless_skips(self) -> list[int]:
        """These do not help to find the scale. There are none unless there are too many."""
        lowest: dict[int | None, float] = {}
        skips = []
        for step in filter(lambda step: step.overflowed, self.written.steps):
            scaler = step.scalings[0].scaler
            is_new_low = 1 < step.scale < lowest.get(scaler, math.inf)
            if is_new_low and step.has_finite_losses:
                lowest[scaler] = step.scale
            else:
                skips.append(step.number)
        is_too_many = len(skips) > _MOST_SKIPPED * len(self.written.steps)
        return skips if is_too_many and len(skips) >= _FEWEST_SKIPS else []

    @cached_property
    def never_reached(self) -> list[int]:
        """An expert that is routed otherwise in 16 bits lacks a gradient only in some steps."""
        if len(self._pairs) < _FEWEST_STEPS:
            return []
        always = set.intersection(*(wide.with_nonzero_gradient for _, wide in self._pairs))
        return sorted(always.difference(*(step.with_gradient for step in self.written.steps)))

    @cached_property
    def underflows(self) -> tuple[int, list[int]]:
        """These are a step, and the weights that lose nearly all of a gradient in every step."""
        lost: dict[int, list[int]] = {}
        kept = set()
        for ours, wide in self._pairs:
            if not (_is_finite(ours) and _is_finite(wide)):
                continue
            largest = max((gradient.largest for gradient in wide.gradients.values()), default=0)
            matters = min(_MATTERS, _MATTERS_BESIDE_THE_LARGEST * largest)
            for weight in ours.gradients.keys() & wide.gradients.keys():
                gradient = wide.gradients[weight]
                if ours.gradients[weight].nonzeros > _MOST_KEPT * gradient.nonzeros:
                    kept.add(weight)
                elif gradient.largest > matters:
                    lost.setdefault(weight, []).append(ours.number)
        weights = sorted(w for w in lost.keys() - kept if len(lost[w]) >= _FEWEST_STEPS)
        return (lost[weights[0]][_FEWEST_STEPS - 1] if weights else 0), weights


def _shape(step: RecordedStep) -> tuple[int, int]:
    return step.passes, len(step.scalings)


def _is_emptied(ours: RecordedStep, wide: RecordedStep) -> bool:
    if wide.with_nonzero_gradient and not ours.with_nonzero_gradient:
        return True
    return any(here < there for here, there in zip(ours.reached, wide.reached, strict=True))


def _is_finite(step: RecordedStep) -> bool:
    return all(math.isfinite(gradient.largest) for gradient in step.gradients.values())
