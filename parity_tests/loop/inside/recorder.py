"""This runs the loop once, and writes down what it does. It judges nothing."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook as after_every_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_every_step
from torch.utils._pytree import tree_leaves

from parity_tests.loop.inside.injection import Injection
from parity_tests.loop.inside.monitor import Monitor
from parity_tests.loop.inside.patches import (
    Patches,
    autocast_caches,
    keep_float32,
    repeatable,
    users_line,
)
from parity_tests.loop.inside.scalers import Scalers
from parity_tests.loop.inside.tensors import Modules, Weights, graph_of, is_finite, parameters_of
from parity_tests.loop.recording import (
    MOST_OVERFLOWS,
    Conditions,
    DirectStep,
    Inspection,
    Line,
    Progress,
    RecordedStep,
    Recording,
    Scaling,
    Update,
)
from python_ref._autocast import nesting_depth

_MOST_CALLS = 1000  # of one kind within a step; after that, the step is taken never to end


class _Enough(BaseException):
    """Stops the loop. It is no Exception, so that the loop's own handlers let it through."""


def record(function: Callable[[], object], progress: Progress, conditions: Conditions) -> Recording:
    with repeatable(), Patches() as patches:
        return _Recorder(conditions, patches, progress).run(function)


class _Recorder:
    def __init__(self, conditions: Conditions, patches: Patches, progress: Progress) -> None:
        self._conditions, self._patches, self._progress = conditions, patches, progress
        self._recording = Recording(conditions)
        self._step = RecordedStep(0)  # takes what comes before the first scale()
        self._weights, self._modules = Weights(), Modules()
        self._scalers = Scalers(conditions, patches, listener=self)
        self._monitor = Monitor(self._recording.changes, self._line)
        self._injection: Injection | None = None
        self._yet_to_back_off: set[int] = set()
        self._scaled: set[int] = set()  # the weights behind this step's scaled losses
        self._inspected: list[object] = []
        self._cache_is_in_use = False

    def run(self, function: Callable[[], object]) -> Recording:
        recording, returned = self._recording, None
        self._frame = sys._getframe()
        self._listen()
        self._progress(f"before step 1 of the run {self._conditions}")
        try:
            returned = function()
        except _Enough:
            pass
        except (Exception, SystemExit) as error:
            recording.error = None if recording.was_stopped else error
        self._monitor.pause()
        if not recording.was_stopped and self._step_is_over():
            self._end_step()
        recording.has_disabled_scaler = self._scalers.has_met_a_disabled_one
        recording.names = self._modules.names(returned, self._weights)
        recording.spoilt_buffers = self._modules.spoilt_buffers(returned, len(recording.steps))
        return recording

    def _listen(self) -> None:
        patches = self._patches
        patches.wrap(torch.optim.Optimizer, "add_param_group", self._add_param_group)
        patches.wrap(torch.nn.Module, "__call__", self._forward)
        patches.wrap(LRScheduler, "step", self._scheduler_step)
        patches.wrap(torch, "set_autocast_cache_enabled", self._region_changes)
        patches.wrap(torch, "clear_autocast_cache", self._cache_is_cleared)
        patches.enter_context(before_every_step(self._before_optimizer_step))
        patches.enter_context(after_every_step(self._after_step_or_update))
        if self._conditions.scale:
            keep_float32(patches)
        if self._conditions.monitored is not None:
            patches.enter_context(self._monitor)

    # Where steps begin and end

    def _step_is_over(self) -> bool:
        """A loop that leaves the scaler out of its steps calls no update() either."""
        step = self._step
        bypassed = (direct.weights - step.inspected for direct in step.direct_steps)
        has_ended = bool(step.updates) or any(weights & self._scaled for weights in bypassed)
        return bool(step.scalings) and has_ended

    def _end_step(self) -> None:
        step = self._step
        self._monitor.pause()
        step.after, step.non_finite = self._weights.digests(), self._weights.non_finite()
        if self._injection:
            self._injection.end()
            if self._conditions.overflow and step.number == self._conditions.overflow.step:
                self._yet_to_back_off = {i.scaler for i in step.inspections if i.overflow}
            self._yet_to_back_off -= {u.scaler for u in step.updates if u.after < u.before}
        self._recording.steps.append(step)

    def _begin_step(self) -> None:
        if self._step.number == self._conditions.steps:
            self._stop()
        before = self._step.after or self._weights.digests()
        self._step = step = RecordedStep(self._step.number + 1, before=before)
        self._scaled, self._inspected, self._injection = set(), [], None
        self._progress(f"after the start of step {step.number} of the run {self._conditions}")
        if overflow := self._conditions.overflow:
            since = step.number - overflow.step
            if since == 0 or (self._yet_to_back_off and since < MOST_OVERFLOWS):
                self._injection = Injection(overflow, step, self._weights)
                self._patches.callback(self._injection.hooks.close)

    def _stop(self) -> None:
        self._recording.was_stopped = True
        raise _Enough

    # The scaler's calls

    def on_scale(self, call: Callable[[], Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if self._recording.was_stopped or len(self._step.scalings) > _MOST_CALLS:
            self._stop()
        number = self._scalers.number(scaler)
        scale, scaled = scaler.get_scale(), call()
        losses = [leaf for leaf in tree_leaves(scaled) if getattr(leaf, "requires_grad", False)]
        weights = self._weights_behind(losses)
        if self._step_is_over():
            self._end_step()
            self._begin_step()
        elif not self._step.number:
            self._begin_step()
        step, monitored = self._step, self._conditions.monitored
        if step.number == self._conditions.steps and monitored is not None and monitored in weights:
            self._monitor.start(self._weights.tensors[monitored], scale)
        accumulates = bool(step.scalings) and self._weights.have_gradients(weights)
        step.scalings.append(Scaling(self._line(), number, scale, accumulates))
        self._scaled |= weights
        self._recording.has_scaled = True
        if self._injection:
            self._injection.spoil(losses, weights)
        if not self._conditions.scale:
            self._modules.look_at_buffers(step.number)
        return scaled

    def _weights_behind(self, losses: list[torch.Tensor]) -> frozenset[int]:
        nodes = list(graph_of(losses))
        if self._conditions.scale and not self._recording.has_scaled:
            dtypes = {given.dtype for node in nodes for given in node._input_metadata}
            self._recording.has_float16_gradients = torch.float16 in dtypes
        leaves = (node.variable for node in nodes if hasattr(node, "variable"))
        return self._weights.add(filter(self._weights.is_weight, leaves))

    def on_unscale_(self, call: Callable[[], None], scaler: Any, optimizer: Any) -> None:
        weights = self._inspect(scaler, optimizer)
        paused = self._monitor.pause() if self._conditions.monitored in weights else None
        call()
        if paused is not None:
            self._monitor.resume(paused, scale=None)

    def on_step(
        self, call: Callable[[], Any], scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._conditions.monitored in self._inspect(scaler, optimizer):
            self._monitor.pause()
        self._note_a_caching_region()
        return call()

    def _inspect(self, scaler: Any, optimizer: Any) -> frozenset[int]:
        weights = self._weights.add_optimizer(optimizer)
        if not any(optimizer is known for known in self._inspected):
            self._inspected.append(optimizer)
            gradients = (p.grad for p in parameters_of(optimizer) if p.grad is not None)
            overflow = not all(map(is_finite, gradients))
            reached = bool(self._injection and self._injection.reached & weights)
            line, number = self._line(), self._scalers.number(scaler)
            self._step.inspections.append(Inspection(line, number, weights, overflow, reached))
        return weights

    def on_update(self, call: Callable[[], Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        number = self._scalers.number(scaler)
        before, result = scaler.get_scale(), call()
        by_hand = kwargs.get("new_scale", args[0] if args else None) is not None
        by_hand |= scaler.get_backoff_factor() >= 1
        after = scaler.get_scale()
        self._step.updates.append(Update(self._line(), number, before, after, by_hand))
        self._after_step_or_update()
        return result

    # Everything else that the loop calls

    def _add_param_group(
        self, original: Callable[..., None], optimizer: Any, param_group: Any
    ) -> None:
        original(optimizer, param_group)
        self._weights.add_optimizer(optimizer)

    def _before_optimizer_step(self, optimizer: Any, *_: object) -> None:
        weights = self._weights.add_optimizer(optimizer)
        if self._conditions.monitored in weights:
            self._monitor.pause()
        if not self._scalers.is_inside("step"):
            if self._recording.was_stopped or len(self._step.direct_steps) > _MOST_CALLS:
                self._stop()
            self._progress(f"after an optimizer's step in the run {self._conditions}")
            self._step.direct_steps.append(DirectStep(self._line(), weights))
            self._note_a_caching_region()

    def _after_step_or_update(self, *_: object) -> None:
        if self._injection:
            self._injection.after_step_or_update()

    def _forward(
        self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._modules.add(module)
        if self._injection and self._step_is_over():
            self._injection.before_forward()
        return original(module, *args, **kwargs)

    def _scheduler_step(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._step.schedulers.append(self._line())
        original(*args, **kwargs)

    def _region_changes(self, original: Callable[[bool], None], enabled: bool) -> None:
        """Every entry and exit sets this flag, after the others."""
        original(enabled)
        self._cache_is_in_use |= autocast_caches()

    def _cache_is_cleared(self, original: Callable[[], None]) -> None:
        original()
        is_by_hand = nesting_depth() > 0
        self._cache_is_in_use = is_by_hand and autocast_caches()
        if is_by_hand:
            self._step.in_caching_region.clear()

    def _note_a_caching_region(self) -> None:
        if self._cache_is_in_use and nesting_depth():
            self._step.in_caching_region.append(self._line())

    def _line(self) -> Line:
        return users_line(self._frame)
