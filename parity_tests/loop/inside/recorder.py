"""This notes what the loop does with its losses, scalers and optimizers. It judges nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook as after_every_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_every_step
from torch.overrides import _push_mode
from torch.utils._pytree import tree_leaves

from parity_tests.loop.inside.float32 import keep_float32
from parity_tests.loop.inside.gradients import Origins
from parity_tests.loop.inside.passes import Passes
from parity_tests.loop.inside.patches import SIXTEEN_BITS, is_in_backward
from parity_tests.loop.inside.places import users_line
from parity_tests.loop.inside.regions import Regions
from parity_tests.loop.inside.scalers import Scalers
from parity_tests.loop.inside.steps import Steps
from parity_tests.loop.inside.weights import graph_of, is_finite
from parity_tests.loop.patching import wrap
from parity_tests.loop.recording import DirectStep, Event, Inspection, RecordedStep, Scaling, Update


class Recorder:
    def __init__(self, steps: Steps) -> None:
        self._steps, self._conditions, self._weights = steps, steps.conditions, steps.weights
        self._scalers = Scalers(steps.conditions, listener=self)
        self._regions, self._passes = Regions(steps), Passes(steps)
        self._origins, self._is_in_a_plain_step = Origins(steps.weights), False
        self._inspected: dict[int, Inspection] = {}  # in this step, by the optimizer's id
        self._stale: set[int] = set()  # those of them that a later loss has followed
        self._updates: list[Update] = []  # since the last backward pass

    def listen(self) -> None:
        os.register_at_fork(after_in_child=self._steps.start_afresh)
        wrap(torch.optim.Optimizer, "add_param_group", self._add_param_group)
        wrap(torch.autograd, "backward", self._backward)
        before_every_step(self._before_optimizer_step)
        after_every_step(self._after_optimizer_step)
        if self._conditions.scale:
            keep_float32()
        if self._conditions.monitored is not None:
            _push_mode(self._steps.monitor)
        if self._conditions.finds_averages:
            _push_mode(self._steps.averages)
        self._steps.probe.prepare(1)

    # Losses

    def on_scale(self, call: Callable[[], Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        steps = self._steps
        if not steps.recording.has_scaled:
            steps.recording.has_scaled, steps.current = True, RecordedStep(0)
        number = self._scalers.number(scaler)
        scale, scaled = scaler.get_scale(), call()
        steps.recording.scalers[number] = self._scalers.made_at.get(id(scaler))
        self._origins.scale(_tensors_in(scaled), number)
        self._take_losses(_tensors_in((args, kwargs)), _tensors_in(scaled), number, scale)
        return scaled

    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kw: Any) -> Any:
        steps, recording, outputs = self._steps, self._steps.recording, _tensors_in(tensors)
        if not is_in_backward():
            self._updates.clear()
            if not (recording.has_scaled or self._conditions.has_scaler):
                self._take_losses(outputs, outputs, 0, 1.0)
            elif self._conditions.monitored is not None and steps.current.scalings:
                self._monitor(
                    self._weights.behind(graph_of(outputs)), steps.current.scalings[-1].scale
                )
            self._origins.backward(outputs)
            if steps.injection:
                steps.injection.before_backward()
        if steps.current.number <= 1 or not (recording.dtypes or self._conditions.scale):
            dtypes = {given.dtype for node in graph_of(outputs) for given in node._input_metadata}
            recording.dtypes |= {str(d).removeprefix("torch.") for d in dtypes & {*SIXTEEN_BITS}}
        return original(tensors, *args, **kw)

    def _take_losses(
        self,
        given: list[torch.Tensor],
        scaled: list[torch.Tensor],
        scaler: int,
        scale: float,
    ) -> None:
        steps, losses = self._steps, [loss for loss in scaled if loss.requires_grad]
        weights = self._weights.behind(graph_of(losses))
        self._weights.add_unfrozen()
        if steps.take_a_loss(weights):
            self._inspected = {}
        self._stale, self._updates, step = set(self._inspected), [], steps.current
        steps.look_at_buffers(is_going_forward=False)
        self._monitor(weights, scale)
        accumulates = bool(step.scalings) and self._weights.have_gradients(weights)
        finite = all(map(is_finite, given))
        step.scalings.append(Scaling(users_line(), scaler, scale, accumulates, finite))
        step.passes += self._passes.take()
        steps.probe.look_at_losses(step, given, weights)
        if steps.injection:
            steps.injection.spoil(losses)

    def _monitor(self, weights: frozenset[int], scale: float) -> None:
        steps, monitored = self._steps, self._conditions.monitored
        is_last = steps.current.number == self._conditions.steps
        if is_last and monitored is not None and (monitored in weights or steps.injection):
            steps.monitor.start(self._weights.tensors[monitored], scale)

    # The scaler's other calls

    def on_unscale_(self, call: Callable[[], None], scaler: Any, optimizer: Any) -> None:
        monitor = self._steps.monitor
        with self._inspecting(scaler, optimizer) as weights:
            paused = monitor.pause() if self._conditions.monitored in weights else None
            call()
        if paused is not None:
            monitor.resume(paused, scale=None)

    def on_step(
        self, call: Callable[[], Any], scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._inspecting(scaler, optimizer) as weights:
            if self._conditions.monitored in weights:
                self._steps.monitor.pause()
            self._regions.note_a_step()
            self._steps.has_stepped = True
            return call()

    def on_update(self, call: Callable[[], Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        number = self._scalers.number(scaler)
        before, result = scaler.get_scale(), call()
        by_hand = kwargs.get("new_scale", args[0] if args else None) is not None
        by_hand |= scaler.get_backoff_factor() >= 1
        self._updates.append(Update(users_line(), number, before, scaler.get_scale(), by_hand))
        self._steps.current.updates.append(self._updates[-1])
        self._origins.update(number, self._updates[-1].line)
        self._after_step_or_update()
        return result

    def on_a_disabled_scaler(self) -> None:
        self._steps.recording.has_disabled_scaler = True

    @contextmanager
    def _inspecting(self, scaler: Any, optimizer: Any) -> Iterator[frozenset[int]]:
        steps, step, number = self._steps, self._steps.current, self._scalers.number(scaler)
        weights = self._weights.add_optimizer(optimizer)
        step.early_updates += (update.line for update in self._updates if update.scaler == number)
        step.early_updates += self._origins.inspect(weights)[:1]
        if id(optimizer) not in self._inspected:
            self._note_gradients(weights)
            reached = weights & steps.injection.reached if steps.injection else frozenset()
            non_finite = self._weights.with_non_finite_gradient(weights)
            step.inspections.append(Inspection(users_line(), number, weights, non_finite, reached))
            self._inspected[id(optimizer)] = step.inspections[-1]
        try:
            yield weights
        except RuntimeError:
            if id(optimizer) in self._stale:  # the scaler is still waiting for its update()
                event = Event(step.number, self._inspected[id(optimizer)].line)
                steps.recording.skipped_update = steps.recording.skipped_update or event
                steps.publish()
            raise

    # Optimizers

    def _add_param_group(
        self, original: Callable[..., None], optimizer: Any, param_group: Any
    ) -> None:
        original(optimizer, param_group)
        self._weights.add_optimizer(optimizer)

    def _before_optimizer_step(self, optimizer: Any, *_: object) -> None:
        steps, weights = self._steps, self._weights.add_optimizer(optimizer)
        self._weights.note_state(optimizer, is_its_own=False)
        steps.averages.is_paused = steps.has_stepped = True
        if self._conditions.monitored in weights:
            steps.monitor.pause()
        if not self._scalers.is_inside("step"):
            steps.stop_if_it_never_ends()
            self._note_gradients(weights - steps.current.inspected)
            self._step_directly(weights)
            self._regions.note_a_step()

    def _step_directly(self, weights: frozenset[int]) -> None:
        steps, line = self._steps, users_line()
        is_plain, met_float16 = self._origins.step_directly(weights)
        steps.current.direct_steps.append(DirectStep(line, weights, is_plain))
        if met_float16 and not steps.recording.unscaled_float16:
            steps.recording.unscaled_float16 = Event(max(steps.current.number, 1), line)
        self._is_in_a_plain_step = is_plain
        if is_plain and steps.injection:
            steps.injection.before_a_plain_step()

    def _after_optimizer_step(self, optimizer: Any, *_: object) -> None:
        steps = self._steps
        self._weights.note_state(optimizer, is_its_own=True)
        steps.averages.is_paused = False
        if self._is_in_a_plain_step and steps.injection:
            steps.injection.after_a_plain_step()
        self._is_in_a_plain_step = False
        steps.probe.look_at_updates(optimizer, steps.current.number)
        if self._conditions.measures_by_hand and not steps.current.overflowed:
            self._weights.remember()
        self._after_step_or_update()

    def _after_step_or_update(self) -> None:
        if self._steps.injection:
            self._steps.injection.after_step_or_update()
        self._steps.probe.prepare(self._steps.coming)

    def _note_gradients(self, weights: frozenset[int]) -> None:
        step, tensors = self._steps.current, self._weights.tensors
        step.with_gradient |= {weight for weight in weights if tensors[weight].grad is not None}
        step.with_nonzero_gradient |= {w for w in weights if self._weights.have_gradients([w])}
        self._steps.probe.look_at_gradients(step, weights)


def _tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
