"""This divides what the loop does into steps, and writes each to the journal as it ends."""

import threading
from pathlib import Path

import torch

from parity_tests.loop import gpu
from parity_tests.loop.inside.averages import Averages
from parity_tests.loop.inside.injection import Injection
from parity_tests.loop.inside.modules import Modules
from parity_tests.loop.inside.monitor import Monitor
from parity_tests.loop.inside.places import Lookout, failure_of
from parity_tests.loop.inside.weights import Weights
from parity_tests.loop.journal import Writer
from parity_tests.loop.numbers.probe import Probe
from parity_tests.loop.recording import (
    MOST_OVERFLOWS,
    Conditions,
    Overflow,
    RecordedStep,
    Recording,
)

_MOST_CALLS = 10_000  # of one kind within a step; after that, the step is taken never to end


class Steps:
    def __init__(self, conditions: Conditions, mailbox: Path) -> None:
        self.conditions, self._mailbox = conditions, mailbox
        self.weights, self.modules = Weights(), Modules()
        self.probe = Probe(conditions, self.weights, self.modules)
        self.monitor, self.averages = Monitor(), Averages(self.weights)
        self.start_afresh()

    def start_afresh(self) -> None:
        """A fork gets a journal of its own, and only if it trains."""
        self.recording = Recording(self.conditions, changes=self.monitor.changes)
        self.current = RecordedStep(0)  # takes what comes before the first loss
        self.injection: Injection | None = None
        self.has_stepped = False  # an optimizer has, or a scaler was asked to let it
        self._journal: Writer | None = None
        self._yet_to_back_off: set[int] = set()
        self._scaled: set[int] = set()  # the weights behind this step's losses

    @property
    def is_over(self) -> bool:
        """A loop that leaves the scaler out of its steps calls no update() either."""
        step = self.current
        if not self.recording.has_scaled:
            return bool(step.scalings and step.direct_steps)
        bypassed = (direct.weights - step.inspected for direct in step.direct_steps)
        has_ended = bool(step.updates) or any(weights & self._scaled for weights in bypassed)
        return bool(step.scalings) and has_ended

    @property
    def coming(self) -> int:
        """This is the number of the step that the next loss belongs to."""
        return self.current.number + (self.is_over or not self.current.number)

    @property
    def overflow(self) -> Overflow | None:
        overflow = self.conditions.overflow
        return overflow if overflow and overflow.rank in (None, self.recording.rank) else None

    def take_a_loss(self, weights: frozenset[int]) -> bool:
        """Returns whether it begins a step."""
        self.stop_if_it_never_ends()
        if not self.current.number:
            self.recording.has_losses = True
            self.publish()
        if begins := self.coming > self.current.number:
            self._end()
            self._begin()
        self._scaled |= weights
        return begins

    def stop_if_it_never_ends(self) -> None:
        if max(len(self.current.scalings), len(self.current.direct_steps)) > _MOST_CALLS:
            self._stop()

    def publish(self) -> Writer:
        """Brings the journal up to date with all but the steps."""
        recording = self.recording
        if not self._journal:
            self._journal = Writer(self._mailbox)
            self._lookout = Lookout(self._journal.append, lambda: recording.ranks > 1)
            self._lookout.start()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            recording.rank = torch.distributed.get_rank()
            recording.ranks = torch.distributed.get_world_size()
        if recording.has_ended or len(recording.names) != len(self.weights.tensors):
            recording.names = self.modules.names(self.weights)
        recording.on_stand_in = gpu.was_used()
        recording.spoilt_buffers = self.modules.spoilt_buffers()
        recording.numbers = self.probe.numbers()
        self._journal.update(recording)
        return self._journal

    def finish(self, error: BaseException | None, returned: object = None) -> None:
        recording = self.recording
        if not self._journal or recording.has_ended:
            return
        self._lookout.dismiss()
        self.monitor.pause()
        self.modules.add_returned(returned)
        self.look_at_buffers(is_going_forward=not self.modules.is_going_forward)
        if self.is_over:
            self._end()
        recording.error = failure_of(error, has_ranks=recording.ranks > 1) if error else None
        recording.has_ended = True
        self.publish()

    def look_at_buffers(self, *, is_going_forward: bool) -> None:
        if not self.conditions.scale:
            self.modules.look_at_buffers(self.current.number, is_going_forward=is_going_forward)

    def _end(self) -> None:
        if not (step := self.current).number:
            return
        self.monitor.pause()
        step.after, step.non_finite = self.weights.digests(), self.weights.non_finite()
        step.averages, step.by_hand = self.averages.take(), self.weights.distances()
        if self.injection:
            self.injection.end()
            if self.overflow and step.number == self.overflow.step:
                self._yet_to_back_off = {i.scaler for i in step.inspections if i.overflow}
            self._yet_to_back_off -= {u.scaler for u in step.updates if u.after < u.before}
        self.publish().append(step)

    def _begin(self) -> None:
        if self.current.number == self.conditions.steps:
            self._stop()
        # SAM moves the weights in a pass with no optimizer's step, and takes that back in the next.
        if self.conditions.measures_by_hand and (self.has_stepped or not self.current.number):
            self.weights.remember()
        before = self.current.after or self.weights.digests()
        self.current = step = RecordedStep(self.current.number + 1, before=before)
        self._scaled, self.injection, self.has_stepped = set(), None, False
        if (overflow := self.overflow) and not overflow.in_forward:
            since = step.number - overflow.step
            goes_on = overflow.lasts or (self._yet_to_back_off and since < MOST_OVERFLOWS)
            if since == 0 or (since > 0 and goes_on):
                self.injection = Injection(overflow, step, self.weights)

    def _stop(self) -> None:
        """The checker ends the process. An exception could be caught, or start a long clean-up."""
        self.recording.was_stopped = True
        self.publish()
        threading.Event().wait()
