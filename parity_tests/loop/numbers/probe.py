"""The recorder tells this what the loop does, and it writes down what it sees of the numbers.

Looking at every operator is slow. It is done in the forward pass of one step, to measure the room
that is left, and in a rerun for the steps that are suspected.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from parity_tests.loop.inside.modules import Modules
from parity_tests.loop.inside.patches import is_in_a_region, is_in_backward
from parity_tests.loop.inside.places import users_line
from parity_tests.loop.inside.weights import Weights, plain
from parity_tests.loop.numbers.calls import Calls
from parity_tests.loop.numbers.operators import HALVES, is_readable, is_wrapped, magnitude
from parity_tests.loop.numbers.room import Room
from parity_tests.loop.numbers.seen import Gradient, Numbers, Traces
from parity_tests.loop.numbers.tracer import Tracer
from parity_tests.loop.numbers.updates import Movements
from parity_tests.loop.patching import wrap
from parity_tests.loop.recording import Conditions, RecordedStep
from python_ref._autocast import nesting_depth

_MEASURED_STEP = 2  # all of the script's set-up comes before the first
_MOST_PASSES, _MOST_TRACED_PASSES = 100, 8  # that lead to no loss
_MOST_SPOILT_EVALUATIONS = 1000  # that are written down


class Stuck(BaseException):
    """This ends the loop. It is no Exception, so that the loop's own handlers let it through."""


class Probe:
    def __init__(self, conditions: Conditions, weights: Weights, modules: Modules) -> None:
        self._conditions, self._weights, self._modules = conditions, weights, modules
        self._numbers, self._step = Numbers(), 0
        self._calls = Calls(notes_lines=bool(conditions.examined))
        self._is_as_written = not (conditions.scale or conditions.overflow)
        self._room = Room(self._calls, self._numbers.largest)
        self._tracer: Tracer | None = None
        self._movements = Movements(weights, self._numbers) if self._is_as_written else None
        self._first_had_gradients: dict[int, bool] = {}  # by module, since the cache was cleared
        self._evaluations = 0
        wrap(torch, "clear_autocast_cache", self._cache_is_cleared)
        if self._is_as_written:
            wrap(torch._C, "_set_grad_enabled", self._gradients_are_switched)

    def numbers(self) -> Numbers:
        if len(self._numbers.paths) != len(self._numbers.classes):
            paths = self._modules.paths()
            self._numbers.paths = {key: paths.get(key, "") for key in self._numbers.classes}
        return self._numbers

    def prepare(self, number: int) -> None:
        """What follows belongs to this step, from its forward pass on. It may be said twice."""
        if number == self._step or torch._C._current_autograd_node():
            return
        self._step = number
        if number in self._conditions.examined:
            if not self._tracer:
                self._tracer = Tracer(self._calls)
                self._tracer.start()
            self._tracer.traces = self._numbers.traces[number] = Traces()
        elif self._tracer:
            self._tracer.stop()
            self._tracer = None
        elif number == _MEASURED_STEP and self._is_as_written and not self._conditions.examined:
            self._room.start()

    def forward(self, call: partial[Any], module: Module) -> Any:
        if self._conditions.overflow:
            return call()
        self._numbers.classes.setdefault(id(module), type(module).__name__)
        # The output of a module without weights may well be a mask.
        is_watched = self._is_as_written and module._parameters
        if is_watched and is_in_a_region():
            self._look_for_reused_casts(module)
        output = self._calls.run(call, module)
        if is_watched and _has_values(output) and output.dtype in HALVES:
            self._look_at_output(module, output)
        is_outermost = self._calls.module is None and not is_in_backward()
        # What comes before the first step is often a trial on made-up input.
        if is_outermost and self._step > 1 and not (module.training and torch.is_grad_enabled()):
            self._look_at_evaluation((call.args, call.keywords), output)
        return output

    def look_at_pass(self, passes: int, outputs: list[Any]) -> None:
        """A loop that drops each batch with a NaN might otherwise never come to a step."""
        most = _MOST_TRACED_PASSES if self._tracer and self._tracer.traces.tested else _MOST_PASSES
        if passes > most and any(t.isnan().any() for t in filter(is_readable, outputs)):
            raise Stuck(f"{passes} forward passes have led to no step, and the last gave NaN")

    def look_at_losses(
        self, step: RecordedStep, losses: list[Tensor], behind: frozenset[int]
    ) -> None:
        self.prepare(step.number)  # the count starts again at the first use of a scaler
        self._room.stop()
        step.reached.append(len(behind) if any(plain(loss).any() for loss in losses) else 0)
        if tracer := self._tracer:
            traces = tracer.traces
            traces.loss = traces.loss or tracer.why_not_finite(losses)
            for weight, line in tracer.stale_casts.behind(losses).items():
                if self._weights.is_weight(weight):
                    for number in self._weights.add([weight]):
                        traces.cut_off.setdefault(number, line)

    def look_at_gradients(self, step: RecordedStep, weights: frozenset[int]) -> None:
        """This comes before they are unscaled."""
        if self._conditions.overflow or not step.scalings:
            return
        gradients = {w: g for w in weights if (g := self._weights.tensors[w].grad) is not None}
        for weight, gradient in gradients.items():
            if is_readable(values := plain(gradient)):
                scale = step.scalings[-1].scale
                largest = magnitude(values) / scale if scale else math.nan
                step.gradients[weight] = Gradient(int(values.count_nonzero()), largest)
        if tracer := self._tracer:
            traces = tracer.traces
            traces.gradient = traces.gradient or tracer.why_not_finite([*gradients.values()])
            traces.zeros |= {w: why for w, g in gradients.items() if (why := tracer.why_zero(g))}

    def look_at_updates(self, optimizer: Any, step: int) -> None:
        if self._movements:
            self._movements.after_step(optimizer, step)

    def _look_at_output(self, module: Module, output: Tensor) -> None:
        largest = magnitude(output)
        self._room.note(id(module), largest)
        if not math.isfinite(largest):
            self._numbers.has_overflowed = True
            if self._calls.is_training:
                self._numbers.spoilt_output = self._numbers.spoilt_output or self._step

    def _look_at_evaluation(self, given: object, output: object) -> None:
        """An output of -inf may be masked on purpose, and one whose input has NaN says nothing."""
        self._evaluations += 1
        outputs = filter(_has_values, tree_leaves(output))
        spoilt = [tensor for tensor in outputs if not tensor.detach().max().item() < math.inf]
        inputs = filter(_has_values, tree_leaves(given))
        if not spoilt or any(math.isnan(magnitude(tensor)) for tensor in inputs):
            return
        if len(self._numbers.spoilt_evaluations) < _MOST_SPOILT_EVALUATIONS:
            self._numbers.spoilt_evaluations[self._evaluations] = self._step
        if self._tracer and (culprit := self._tracer.why_not_finite(spoilt)):
            self._tracer.traces.evaluations[self._evaluations] = culprit

    def _look_for_reused_casts(self, module: Module) -> None:
        has_gradients = torch.is_grad_enabled()
        if has_gradients > self._first_had_gradients.setdefault(id(module), has_gradients):
            self._numbers.may_reuse_casts.setdefault(None, self._step)

    def _gradients_are_switched(self, original: Callable[[bool], None], enabled: bool) -> None:
        if enabled and not torch.is_grad_enabled() and nesting_depth():
            self._numbers.may_reuse_casts.setdefault(users_line(), self._step)
        original(enabled)

    def _cache_is_cleared(self, original: Callable[[], None]) -> None:
        original()
        self._first_had_gradients.clear()


def _has_values(value: Any) -> bool:
    return is_readable(value) and not is_wrapped(value)
