"""This divides what the loop does into steps, and writes them down. It judges nothing."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook as after_every_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_every_step
from torch.utils._pytree import tree_leaves

from parity_tests.loop import gpu
from parity_tests.loop.inside.averages import Averages
from parity_tests.loop.inside.injection import Injection, with_nan
from parity_tests.loop.inside.modules import Modules
from parity_tests.loop.inside.monitor import Monitor
from parity_tests.loop.inside.patches import SIXTEEN_BITS, keep_float32, wrap
from parity_tests.loop.inside.places import failure_of, keep_telling, users_line
from parity_tests.loop.inside.regions import Regions
from parity_tests.loop.inside.scalers import Scalers
from parity_tests.loop.inside.weights import Weights, graph_of, is_finite
from parity_tests.loop.journal import Writer
from parity_tests.loop.numbers.probe import Probe
from parity_tests.loop.recording import (
    MOST_OVERFLOWS,
    Conditions,
    DirectStep,
    Event,
    Inspection,
    Overflow,
    RecordedStep,
    Recording,
    Scaling,
    Update,
)

_MOST_CALLS = 10_000  # of one kind within a step; after that, the step is taken never to end


class _Depths(threading.local):
    forward = 0


class Recorder:
    def __init__(self, conditions: Conditions, mailbox: Path) -> None:
        self._conditions, self._mailbox = conditions, mailbox
        self._weights, self._modules = Weights(), Modules()
        self._scalers = Scalers(conditions, listener=self)
        self._regions = Regions(self._cache_is_cleared, self._cuda_refuses)
        self._probe = Probe(conditions, self._weights, self._modules)
        self._monitor, self._averages = Monitor(), Averages(self._weights)
        self._depths = _Depths()
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)
        self._listen()
        self._probe.prepare(1)

    def _start_afresh(self) -> None:
        """A fork gets a journal of its own, and only if it trains."""
        self._journal: Writer | None = None
        self._recording = Recording(self._conditions, changes=self._monitor.changes)
        self._step = RecordedStep(0)  # takes what comes before the first loss
        self._injection: Injection | None = None
        self._yet_to_back_off: set[int] = set()
        self._scaled: set[int] = set()  # the weights behind this step's losses
        self._inspected: dict[int, Inspection] = {}  # by the optimizer's id
        self._stale: set[int] = set()  # the optimizers that a later loss has followed
        self._passes, self._is_going_forward, self._has_made_nan = 0, False, False

    def _listen(self) -> None:
        wrap(torch.optim.Optimizer, "add_param_group", self._add_param_group)
        wrap(torch.nn.Module, "__call__", self._forward)
        wrap(torch.autograd, "backward", self._backward)
        before_every_step(self._before_optimizer_step)
        after_every_step(self._after_optimizer_step)
        if self._conditions.scale:
            keep_float32()
        if self._conditions.monitored is not None:
            self._monitor.__enter__()
        if self._conditions.finds_averages:
            self._averages.__enter__()

    # The journal

    def open_journal(self) -> Writer:
        if not self._journal:
            self._journal = Writer(self._mailbox)
            keep_telling(self._journal.append, lambda: self._recording.ranks > 1)
            self._publish()
        return self._journal

    def finish(self, error: BaseException | None, returned: object = None) -> None:
        recording = self._recording
        if not self._journal or recording.has_ended:
            return
        self._monitor.pause()
        self._modules.add_returned(returned)
        self._look_at_buffers(is_going_forward=not self._is_going_forward)
        if self._step_is_over():
            self._end_step()
        recording.names = self._modules.names(self._weights)
        recording.error = failure_of(error, has_ranks=recording.ranks > 1) if error else None
        recording.has_ended = True
        self._publish()

    def _publish(self) -> None:
        recording = self._recording
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            recording.rank = torch.distributed.get_rank()
            recording.ranks = torch.distributed.get_world_size()
        if len(recording.names) != len(self._weights.tensors):
            recording.names = self._modules.names(self._weights)
        recording.has_disabled_scaler = self._scalers.has_met_a_disabled_one
        recording.has_region, recording.on_stand_in = self._regions.has_met_one, gpu.was_used()
        recording.spoilt_buffers = self._modules.spoilt_buffers()
        recording.numbers = self._probe.numbers()
        self.open_journal().update(recording)

    # Where steps begin and end

    def _step_is_over(self) -> bool:
        """A loop that leaves the scaler out of its steps calls no update() either."""
        step = self._step
        if not self._recording.has_scaled:
            return bool(step.scalings and step.direct_steps)
        bypassed = (direct.weights - step.inspected for direct in step.direct_steps)
        has_ended = bool(step.updates) or any(weights & self._scaled for weights in bypassed)
        return bool(step.scalings) and has_ended

    @property
    def _coming(self) -> int:
        """This is the number of the step that the next loss belongs to."""
        return self._step.number + (self._step_is_over() or not self._step.number)

    @property
    def _overflow(self) -> Overflow | None:
        overflow = self._conditions.overflow
        return overflow if overflow and overflow.rank in (None, self._recording.rank) else None

    def _end_step(self) -> None:
        step = self._step
        self._monitor.pause()
        step.after, step.non_finite = self._weights.digests(), self._weights.non_finite()
        step.averages, step.by_hand = self._averages.take(), self._weights.distances()
        if self._injection:
            self._injection.end()
            if self._overflow and step.number == self._overflow.step:
                self._yet_to_back_off = {i.scaler for i in step.inspections if i.overflow}
            self._yet_to_back_off -= {u.scaler for u in step.updates if u.after < u.before}
        self._publish()
        self.open_journal().append(step)

    def _begin_step(self) -> None:
        if self._step.number == self._conditions.steps:
            self._stop()
        before = self._step.after or self._weights.digests()
        self._step = step = RecordedStep(self._step.number + 1, before=before)
        self._scaled, self._inspected, self._stale, self._injection = set(), {}, set(), None
        if self._conditions.measures_by_hand:
            self._weights.remember()
        if (overflow := self._overflow) and not overflow.in_forward:
            since = step.number - overflow.step
            if since == 0 or (self._yet_to_back_off and since < MOST_OVERFLOWS):
                self._injection = Injection(overflow, step, self._weights)

    def _stop(self) -> None:
        """The checker ends the process. An exception could be caught, or start a long clean-up."""
        self._recording.was_stopped = True
        self._publish()
        threading.Event().wait()

    # Losses

    def _take_losses(self, outputs: Any, scaler: int | None, scale: float, given: Any) -> None:
        if len(self._step.scalings) > _MOST_CALLS:
            self._stop()
        losses = [leaf for leaf in tree_leaves(outputs) if getattr(leaf, "requires_grad", False)]
        leaves = (node.variable for node in graph_of(losses) if hasattr(node, "variable"))
        weights = self._weights.add(filter(self._weights.is_weight, leaves))
        self._weights.add_unfrozen()
        if not self._step.number:
            self._recording.has_losses = True
            self._publish()
        if (coming := self._coming) > self._step.number:
            if self._step.number:
                self._end_step()
            self._begin_step()
        self._look_at_buffers(is_going_forward=False)
        step, monitored = self._step, self._conditions.monitored
        is_last = coming == self._conditions.steps
        if is_last and monitored is not None and (monitored in weights or self._injection):
            self._monitor.start(self._weights.tensors[monitored], scale)
        accumulates = bool(step.scalings) and self._weights.have_gradients(weights)
        finite = all(is_finite(t) for t in tree_leaves(given) if isinstance(t, torch.Tensor))
        step.scalings.append(Scaling(users_line(), scaler, scale, accumulates, finite))
        step.passes, self._passes = step.passes + self._passes, 0
        self._probe.look_at_losses(step.number, tree_leaves(given), weights)
        self._scaled |= weights
        self._stale |= self._inspected.keys()
        if self._injection:
            self._injection.spoil(losses)

    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kw: Any) -> Any:
        recording = self._recording
        outputs = [leaf for leaf in tree_leaves(tensors) if isinstance(leaf, torch.Tensor)]
        has_scaler = recording.has_scaled or self._conditions.has_scaler
        if not has_scaler and not _is_in_backward():
            self._take_losses(outputs, None, 1.0, outputs)
        if self._step.number <= 1 or not (recording.dtypes or self._conditions.scale):
            dtypes = {given.dtype for node in graph_of(outputs) for given in node._input_metadata}
            recording.dtypes |= {str(d).removeprefix("torch.") for d in dtypes & {*SIXTEEN_BITS}}
        return original(tensors, *args, **kw)

    def _note_gradients(self, weights: frozenset[int]) -> None:
        with_gradient = {w for w in weights if self._weights.tensors[w].grad is not None}
        self._step.with_gradient |= with_gradient
        self._probe.look_at_gradients(self._step, weights)
        nonzero = (weight for weight in with_gradient if self._weights.have_gradients([weight]))
        self._step.with_nonzero_gradient.update(nonzero)

    # The scaler's calls

    def on_scale(self, call: Callable[[], Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._recording.has_scaled:
            self._recording.has_scaled, self._step = True, RecordedStep(0)
        number = self._scalers.number(scaler)
        scale, scaled = scaler.get_scale(), call()
        self._take_losses(scaled, number, scale, (args, kwargs))
        return scaled

    def on_unscale_(self, call: Callable[[], None], scaler: Any, optimizer: Any) -> None:
        with self._inspecting(scaler, optimizer) as weights:
            paused = self._monitor.pause() if self._conditions.monitored in weights else None
            call()
        if paused is not None:
            self._monitor.resume(paused, scale=None)

    def on_step(
        self, call: Callable[[], Any], scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._inspecting(scaler, optimizer) as weights:
            if self._conditions.monitored in weights:
                self._monitor.pause()
            self._note_a_caching_region()
            return call()

    @contextmanager
    def _inspecting(self, scaler: Any, optimizer: Any) -> Iterator[frozenset[int]]:
        step, number = self._step, self._scalers.number(scaler)
        weights = self._weights.add_optimizer(optimizer)
        step.early_updates += (update.line for update in step.updates if update.scaler == number)
        if id(optimizer) not in self._inspected:
            self._note_gradients(weights)
            reached = bool(self._injection and self._injection.reached & weights)
            non_finite = self._weights.with_non_finite_gradient(weights)
            step.inspections.append(Inspection(users_line(), number, weights, non_finite, reached))
            self._inspected[id(optimizer)] = step.inspections[-1]
        try:
            yield weights
        except RuntimeError:
            if id(optimizer) in self._stale:  # the scaler is still waiting for its update()
                event = Event(step.number, self._inspected[id(optimizer)].line)
                self._recording.skipped_update = self._recording.skipped_update or event
                self._publish()
            raise

    def on_update(self, call: Callable[[], Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        number = self._scalers.number(scaler)
        before, result = scaler.get_scale(), call()
        by_hand = kwargs.get("new_scale", args[0] if args else None) is not None
        by_hand |= scaler.get_backoff_factor() >= 1
        after = scaler.get_scale()
        self._step.updates.append(Update(users_line(), number, before, after, by_hand))
        self._after_step_or_update()
        return result

    # Optimizers

    def _add_param_group(
        self, original: Callable[..., None], optimizer: Any, param_group: Any
    ) -> None:
        original(optimizer, param_group)
        self._weights.add_optimizer(optimizer)

    def _before_optimizer_step(self, optimizer: Any, *_: object) -> None:
        weights = self._weights.add_optimizer(optimizer)
        self._weights.note_state(optimizer, is_its_own=False)
        self._averages.is_paused = True
        if self._conditions.monitored in weights:
            self._monitor.pause()
        if not self._scalers.is_inside("step"):
            if len(self._step.direct_steps) > _MOST_CALLS:
                self._stop()
            self._note_gradients(weights - self._step.inspected)
            self._step.direct_steps.append(DirectStep(users_line(), weights))
            self._note_a_caching_region()

    def _after_optimizer_step(self, optimizer: Any, *_: object) -> None:
        self._weights.note_state(optimizer, is_its_own=True)
        self._averages.is_paused = False
        self._probe.look_at_updates(optimizer, self._step.number)
        if self._conditions.measures_by_hand and not self._step.overflowed:
            self._weights.remember()
        self._after_step_or_update()

    def _after_step_or_update(self) -> None:
        if self._injection:
            self._injection.after_step_or_update()
        self._probe.prepare(self._coming)

    # Forward passes and regions

    def _forward(
        self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        is_outermost = not self._depths.forward and not _is_in_backward()
        if is_outermost:
            self._look_at_buffers(is_going_forward=True)
            if self._injection and self._step_is_over():
                self._injection.before_forward()
        self._modules.add(module)
        self._depths.forward += 1
        try:
            output = self._probe.forward(partial(original, module, *args, **kwargs), module)
        finally:
            self._depths.forward -= 1
        if is_outermost and any(getattr(t, "grad_fn", None) for t in tree_leaves(output)):
            self._passes += 1
            self._probe.look_at_pass(self._passes, tree_leaves(output))
            overflow = self._overflow
            if overflow and overflow.in_forward and overflow.step == self._coming:
                output = output if self._has_made_nan else with_nan(output)
                self._has_made_nan = True
        return output

    def _look_at_buffers(self, *, is_going_forward: bool) -> None:
        """They are looked at whenever forward passes begin or end."""
        if not self._conditions.scale and is_going_forward != self._is_going_forward:
            self._is_going_forward = is_going_forward
            self._modules.look_at_buffers(self._step.number, after_forward=not is_going_forward)

    def _note_a_caching_region(self) -> None:
        if self._regions.hold_casts:
            self._step.in_caching_region.append(users_line())

    def _cache_is_cleared(self) -> None:
        self._recording.clears_cache_by_hand |= bool(self._step.in_caching_region)
        self._step.in_caching_region.clear()

    def _cuda_refuses(self) -> None:
        event = Event(self._coming, users_line())
        self._recording.refused_on_cuda = self._recording.refused_on_cuda or event


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
