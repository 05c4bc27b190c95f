"""The recorder tells this what the loop does, and it writes down what it sees of the numbers.

Looking at every operator is slow. It is done in the forward pass of one step, to measure the room
that is left, and in a rerun for the steps that are suspected.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from parity_tests.loop.inside.modules import Modules
from parity_tests.loop.inside.patches import is_in_a_region
from parity_tests.loop.inside.weights import Weights, plain
from parity_tests.loop.numbers.calls import Calls
from parity_tests.loop.numbers.operators import HALVES, is_readable, magnitude
from parity_tests.loop.numbers.room import Room
from parity_tests.loop.numbers.seen import Gradient, Numbers, Traces
from parity_tests.loop.numbers.tracer import Tracer
from parity_tests.loop.numbers.updates import Movements
from parity_tests.loop.patching import wrap
from parity_tests.loop.recording import Conditions, RecordedStep

_MEASURED_STEP = 2  # all of the script's set-up comes before the first
_MOST_PASSES, _MOST_TRACED_PASSES = 100, 8  # that lead to no loss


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
        wrap(torch, "clear_autocast_cache", self._cache_is_cleared)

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

    def forward(self, call: Callable[[], Any], module: Module) -> Any:
        if not self._is_as_written:
            return call()
        self._numbers.classes.setdefault(id(module), type(module).__name__)
        if is_in_a_region() and module._parameters:
            self._look_for_reused_casts(module)
        output = self._calls.run(call, module)
        # The output of a module without weights may well be a mask.
        if module._parameters and is_readable(output) and output.dtype in HALVES:
            self._look_at_output(module, output)
        return output

    def look_at_pass(self, passes: int, outputs: list[Any]) -> None:
        """A loop that drops each batch with a NaN might otherwise never come to a step."""
        most = _MOST_TRACED_PASSES if self._tracer and self._tracer.traces.tested else _MOST_PASSES
        if passes > most and any(t.isnan().any() for t in filter(is_readable, outputs)):
            raise Stuck(f"{passes} forward passes have led to no step, and the last gave NaN")

    def look_at_losses(self, step: int, losses: list[Tensor], behind: frozenset[int]) -> None:
        self.prepare(step)  # the count starts again at the first use of a scaler
        self._room.stop()
        if tracer := self._tracer:
            traces = tracer.traces
            traces.loss = traces.loss or tracer.why_not_finite(losses)
            for weight, line in tracer.stale_casts.take():
                if self._weights.is_weight(weight):
                    for number in self._weights.add([weight]) - behind:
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
        if torch._C._functorch.is_functorch_wrapped_tensor(output):  # vmap hides its values
            return
        largest = magnitude(output)
        self._room.note(id(module), largest)
        if self._calls.is_training and not math.isfinite(largest):
            self._numbers.spoilt_output = self._numbers.spoilt_output or self._step

    def _look_for_reused_casts(self, module: Module) -> None:
        has_gradients = torch.is_grad_enabled()
        if has_gradients > self._first_had_gradients.setdefault(id(module), has_gradients):
            self._numbers.reuses_casts = self._numbers.reuses_casts or self._step

    def _cache_is_cleared(self, original: Callable[[], None]) -> None:
        original()
        self._first_had_gradients.clear()
