"""The situations of the scaler's calls, which depend on what came before."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from parity_tests.cases.situation import Situation as S
from parity_tests.harness.bench import SCALER_CALLS, Bench
from parity_tests.harness.situations import numbers
from parity_tests.protocol import ops
from parity_tests.protocol.answers import Observation


@dataclass
class _Unscaled:
    gradients: str  # as text, in which NaN equals itself
    had_gradients: bool
    overflow: bool
    stepped: bool = False


class ScalerHistory:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._begin_scaler()

    def follow(self, op: ops.Op, before: Observation, after: Observation) -> Iterator[S]:
        if isinstance(op, ops.NewScaler):
            yield from self._construction(op, after)
        elif not isinstance(op, SCALER_CALLS):
            yield from self._change(op)
        elif self._bench.scaler and not self._bench.scaler.enabled:
            yield S.DISABLED
        elif isinstance(op, ops.Step | ops.Unscale | ops.Update | ops.UpdateTo) and (
            not self._started
        ):
            yield S.BEFORE_FIRST_SCALE
        else:
            yield from numbers.of_scale(after.scale or 0.0)
            yield from self._call(op, before, after)

    def _begin_scaler(self) -> None:
        self._started = self._last_overflowed = self._scaled_lately = False
        self._unscaled: dict[object, _Unscaled] = {}
        self._seen: set[str] = set()

    def _construction(self, op: ops.NewScaler, after: Observation) -> Iterator[S]:
        yield S.CONSTRUCTION
        if not op.enabled:
            yield S.DISABLED
        elif math.isnan(op.growth_factor) or math.isnan(op.backoff_factor):
            yield S.NAN_FACTOR
        elif after.rejected:
            yield S.BAD_FACTOR
        else:
            yield from numbers.of_new_scale(op.init_scale)
            yield from numbers.of_settings(op.growth_factor, op.backoff_factor, op.growth_interval)
        if op == ops.NewScaler():
            yield S.DEFAULTS
        if not after.rejected:
            if self._bench.scaler:
                yield S.SECOND_SCALER
            self._begin_scaler()

    def _change(self, op: ops.Op) -> Iterator[S]:
        match op:
            case ops.ReplaceOptimizer():
                if op.optimizer in self._unscaled:  # what it found still counts
                    self._unscaled[object()] = self._unscaled.pop(op.optimizer)
                changed = op.optimizer in self._seen
            case ops.AddParameters():
                changed = op.optimizer in self._seen
            case ops.ReplaceParameter():
                changed = bool(self._seen)
            case _:
                changed = False
        if changed:
            yield S.CHANGED_OPTIMIZER

    def _call(self, op: ops.Op, before: Observation, after: Observation) -> Iterator[S]:
        match op:
            case ops.Backward() | ops.BackwardLoss() | ops.Scale():
                yield from self._scaling(op)
            case ops.Unscale():
                yield from self._unscale(op.optimizer, before, after)
            case ops.Step():
                yield from self._step(op.optimizer, before, after)
            case ops.Update():
                yield from self._update(before, after)
            case ops.UpdateTo():
                yield S.MANUAL_UPDATE
                yield from numbers.of_new_scale(op.scale)
                yield from self._if_mid_iteration(S.MANUAL_UPDATE_MID_ITERATION)
                self._unscaled, self._scaled_lately = {}, False
            case ops.Load() | ops.Restore() | ops.Save():
                yield S.LOAD
                yield from self._if_mid_iteration(S.LOAD_MID_ITERATION)
                if isinstance(op, ops.Load):
                    yield from _of_load(op)
            case _:
                yield S.SETTERS
                yield from self._if_mid_iteration(S.SETTER_MID_ITERATION)
                yield from _of_setter(op)

    def _if_mid_iteration(self, situation: S) -> Iterator[S]:
        if self._unscaled:
            yield situation

    def _scaling(self, op: ops.Op) -> Iterator[S]:
        self._started = self._scaled_lately = True
        yield S.SCALED_OUTPUT if isinstance(op, ops.Scale) else S.BACKWARD
        yield from self._if_mid_iteration(S.SCALING_AFTER_STEP)
        if isinstance(op, ops.Scale) and op.dtype != "float32":
            yield S.SCALED_OTHER_DTYPE
        if isinstance(op, ops.Backward) and any(
            self._bench.parameters[name].dtype == "float64" for name in op.gradients
        ):
            yield S.FLOAT64_GRADIENT

    def _unscale(self, optimizer: str, before: Observation, after: Observation) -> Iterator[S]:
        if optimizer in self._unscaled:
            yield S.UNSCALE_AFTER_STEP if self._unscaled[optimizer].stepped else S.SECOND_UNSCALE
        else:
            yield S.UNSCALE
            yield from self._unscaling(optimizer, before, after)

    def _unscaling(self, optimizer: str, before: Observation, after: Observation) -> Iterator[S]:
        held = self._bench.held_by(optimizer)
        present = [name for name in held if name in before.gradients]
        yield from (
            numbers.of_holdings(self._bench, optimizer, before) if present else [S.NO_GRADIENTS]
        )
        if self._unscaled or self._seen - {optimizer}:
            yield S.SEVERAL_OPTIMIZERS
        if any(self._bench.parameters[name].dtype == "float16" for name in present):
            yield S.FLOAT16_GRADIENT
            return
        yield from numbers.of_unscaling(held, before, after)
        if not self._scaled_lately:
            yield S.STEP_WITHOUT_SCALING
        finite = all(math.isfinite(value) for name in present for value in before.gradients[name])
        self._unscaled[optimizer] = _Unscaled(_text(held, after), bool(present), not finite)
        self._seen.add(optimizer)

    def _step(self, optimizer: str, before: Observation, after: Observation) -> Iterator[S]:
        unscaled = self._unscaled.get(optimizer)
        if unscaled is None:
            yield from self._unscaling(optimizer, before, after)
            if (unscaled := self._unscaled.get(optimizer)) is None:
                return
        elif unscaled.stepped:
            yield S.SECOND_STEP
            return
        elif not unscaled.had_gradients:
            yield S.NO_GRADIENTS
        else:
            yield S.UNSCALE
            if len(self._unscaled) > 1:
                yield S.SEVERAL_OPTIMIZERS
            if unscaled.gradients != _text(self._bench.held_by(optimizer), before):
                yield S.GRADIENT_CHANGED_AFTER_UNSCALE
        if unscaled.had_gradients:
            unscaled.stepped = True
            yield S.SKIPPED_STEP if unscaled.overflow else S.CLEAN_STEP
            if self._last_overflowed and not unscaled.overflow:
                yield S.CLEAN_AFTER_OVERFLOW
            if not unscaled.overflow and _is_due_to_grow(before):
                yield S.GROWTH

    def _update(self, before: Observation, after: Observation) -> Iterator[S]:
        checked = [unscaled for unscaled in self._unscaled.values() if unscaled.had_gradients]
        if not checked:
            yield S.UPDATE_WITHOUT_CHECK
            return
        if not all(unscaled.stepped for unscaled in checked):
            yield S.UPDATE_WITHOUT_STEP
        overflow = any(unscaled.overflow for unscaled in checked)
        if self._last_overflowed:
            yield S.REPEATED_OVERFLOW if overflow else S.CLEAN_AFTER_OVERFLOW
        yield from _of_update(overflow, before, after)
        self._unscaled, self._scaled_lately, self._last_overflowed = {}, False, overflow


def _of_update(overflow: bool, before: Observation, after: Observation) -> Iterator[S]:
    state = before.state
    assert state, "torch has a state whenever its scaler is enabled"
    tracker, interval = state.growth_tracker or 0, state.growth_interval or 0
    scale, new_scale = before.scale or 0.0, after.scale or 0.0
    if overflow:
        yield S.BACKOFF
        yield from numbers.of_settings(backoff=state.backoff_factor or 0.0)
        if tracker:
            yield S.OVERFLOW_AFTER_CLEAN
    elif _is_due_to_grow(before):
        yield S.GROWTH
        yield from numbers.of_settings(growth=state.growth_factor or 0.0)
        if new_scale == scale != 0 and state.growth_factor != 1 and math.isfinite(scale):
            yield S.GROWTH_OVERFLOWS if abs(scale) > 1 else S.UNUSUAL_SETTING
    else:
        yield S.CLEAN_UPDATE
        if tracker >= interval:
            yield S.TRACKER_PAST_INTERVAL
    if new_scale < 1:
        yield S.UPDATE_BELOW_ONE
    if new_scale > 65536:
        yield S.LARGE_SCALE


def _is_due_to_grow(seen: Observation) -> bool:
    return bool(seen.state and (seen.state.growth_tracker or 0) + 1 == seen.state.growth_interval)


def _of_load(op: ops.Load) -> Iterator[S]:
    yield from numbers.of_new_scale(op.scale)
    yield from numbers.of_settings(op.growth_factor, op.backoff_factor, op.growth_interval)
    if op.growth_tracker < 0:
        yield S.NEGATIVE_TRACKER
    if op.growth_tracker >= op.growth_interval:
        yield S.TRACKER_PAST_INTERVAL


def _of_setter(op: ops.Op) -> Iterator[S]:
    match op:
        case ops.SetGrowthFactor():
            yield from numbers.of_settings(growth=op.value)
        case ops.SetBackoffFactor():
            yield from numbers.of_settings(backoff=op.value)
        case ops.SetGrowthInterval():
            yield from numbers.of_settings(interval=op.value)


def _text(held: list[str], observation: Observation) -> str:
    return repr([observation.gradients.get(name) for name in held])
