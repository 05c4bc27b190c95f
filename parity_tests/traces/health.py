"""Tells whether a run has trained. Runs that are ruined or stand still agree under any port."""

import math

from parity_tests.output.text import count
from parity_tests.traces.trace import Line, Summary, Tensors


class Health:
    """Watches one run, in memory that does not grow with its length."""

    def __init__(self) -> None:
        self._steps = self._last_taken = self._last_moved = 0
        self.bad_losses = self._bad_losses_in_a_row = 0
        self._has_stepped: list[bool] = []  # each optimizer, on a finite loss
        self._has_gradients = False
        self._parameters: Tensors = {}
        self._buffers: Tensors = {}
        self._at_first: Tensors = {}

    def note_step(self, line: Line) -> None:
        self._steps += 1
        if line.losses:
            self.bad_losses += not line.is_finite
            self._bad_losses_in_a_row = 0 if line.is_finite else self._bad_losses_in_a_row + 1
        skipped = line.skipped or [False]
        self._has_stepped += [False] * (len(skipped) - len(self._has_stepped))
        for index, was_skipped in enumerate(skipped):
            self._has_stepped[index] |= line.is_finite and not was_skipped
        if not all(skipped) and (not line.rates or any(line.rates)):
            self._last_taken = self._steps
        self._has_gradients |= any(0 < g.norm < math.inf for g in (line.gradients or {}).values())
        self.note_weights(line)

    def note_weights(self, line: Line) -> None:
        if not line.parameters:
            return
        before = self._parameters
        if any(t.digest != before.get(name, t).digest for name, t in line.parameters.items()):
            self._last_moved = self._last_taken  # which, in a sampled run, may be an earlier step
        self._parameters = line.parameters
        self._buffers = self._buffers if line.buffers is None else line.buffers
        # A mask that is made anew for a longer sequence is another tensor.
        self._at_first = {
            name: first if (first := self._at_first.get(name, now)).shape == now.shape else now
            for name, now in (self._parameters | self._buffers).items()
        }

    def complaint(self) -> str | None:
        """Says why it proves nothing that another run agrees with this one, and what to do."""
        weights = self._parameters | self._buffers
        if ruined := [name for name, t in weights.items() if _is_ruined(t, self._at_first[name])]:
            more = f" and {len(ruined) - 1:,} more" if ruined[1:] else ""
            return (
                f"the runs end with NaN or a new inf in {ruined[0][:80]}{more}, which would hide a "
                "difference. Start from finite weights, and stop before the runs overflow"
            )
        if self._bad_losses_in_a_row > 1:
            return (
                f"the loss is not finite in the last {self._bad_losses_in_a_row:,} steps, which "
                "would hide a difference. Mend the loss, or stop before those steps"
            )
        if not any(self._has_stepped):
            return (
                "no step was taken on a finite loss, so the runs show nothing. "
                "Lower the initial scale, or take more steps"
            )
        if not all(self._has_stepped):
            return (
                f"optimizer {self._has_stepped.index(False) + 1} of {len(self._has_stepped)} took "
                "no step on a finite loss. Lower the initial scale, or take more steps"
            )
        if not self._last_moved:
            return (
                "no weight ever moved, so the runs show nothing. See that the optimizer has the "
                "model's parameters, and a learning rate above 0"
            )
        if (still := self._steps - self._last_moved) > self._steps / 2:
            return (
                f"no weight moved in the last {still:,} of {count(self._steps, 'step')}. "
                "Look at the skips and the learning rate, or stop before those steps"
            )
        if self.bad_losses > self._steps / 2:
            return (
                f"the loss is not finite in {self.bad_losses:,} of {count(self._steps, 'step')}, "
                "which would hide a difference. Mend the loss"
            )
        if not self._has_gradients:
            return (
                "no finite gradient other than 0 was recorded. Record before the gradients are "
                "cleared, and sample at least one step that is not skipped"
            )
        return None


def _is_ruined(now: Summary, at_first: Summary) -> bool:
    """An infinity that was there at first, as in a mask, is by design. The sum has its sign."""
    if math.isinf(now.norm):
        return math.isfinite(at_first.norm) or repr(now.sum) != repr(at_first.sum)
    return math.isnan(now.norm)
