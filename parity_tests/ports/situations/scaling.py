"""The situations of the scaler's calls. What came before is known from the specification."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from msgspec.structs import asdict, astuple

from parity_tests.cases.situation import Situation as S
from parity_tests.ports.situations import numbers
from parity_tests.protocol import ops
from parity_tests.protocol.answers import Observation
from parity_tests.protocol.world import World
from python_ref.state.scaler import Found, Scaler, Stage


class ScalerHistory:
    def __init__(self, world: World) -> None:
        self._world = world
        self._saved: dict[str, Any] = {}
        self._renewals: dict[str, int] = {}
        self._begin(Scaler())
        self._other = self._scaler, self._scaled_lately, dict[str, str]()

    def follow(self, op: ops.Op, before: Observation, after: Observation) -> Iterator[S]:
        if isinstance(op, ops.Save):
            self._saved = self._scaler.save()
        if isinstance(op, ops.NewScaler):
            yield from self._construction(op, after)
        elif isinstance(op, ops.Repeat):
            yield from self._repetition(op, after)
        elif not isinstance(op, ops.ScalerOp):
            yield from self._change(op)
        elif not self._scaler.enabled:
            yield S.DISABLED
        elif isinstance(op, _NEEDS_A_START) and not self._scaler.started:
            yield S.BEFORE_FIRST_SCALE
        else:
            yield from self._call(op, before, after)
            yield from numbers.of_scale(self._scaler.scale)

    def _begin(self, scaler: Scaler) -> None:
        self._scaler, self._scaled_lately = scaler, False
        self._as_unscaled: dict[str, str] = {}  # each optimizer's gradients, as text

    def _repetition(self, op: ops.Repeat, after: Observation) -> Iterator[S]:
        """The calls within have no answers, so the scaler is taken as the oracle leaves it."""
        yield S.LONG_RUN
        if after.rejected:
            yield S.SECOND_STEP
        held = [name for owner in self._world.optimizers for name in self._world.held_by(owner)]
        if len(set(held)) < len(held):
            yield S.SHARED_PARAMETER
        if any(isinstance(call, ops.Backward) for call in op.calls):
            self._scaler = self._scaler.start()
        if ops.Update() in op.calls and after.state and after.state.scale is not None:
            scale, tracker = after.state.scale, after.state.growth_tracker or 0
            self._scaler = replace(self._scaler, scale=scale, tracker=tracker, optimizers={})

    def _key(self, optimizer: str) -> Hashable:
        return optimizer, self._renewals.get(optimizer)

    def _construction(self, op: ops.NewScaler, after: Observation) -> Iterator[S]:
        yield S.CONSTRUCTION
        if not op.enabled:
            yield S.DISABLED
        elif math.isnan(op.growth_factor) or math.isnan(op.backoff_factor):
            yield from (S.NAN_FACTOR, S.BAD_FACTOR)
        elif after.rejected:
            yield S.BAD_FACTOR
        else:
            yield from numbers.of_new_scale(op.init_scale)
            yield from numbers.of_settings(op.growth_factor, op.backoff_factor, op.growth_interval)
        if op == ops.NewScaler():
            yield S.DEFAULTS
        if not after.rejected:
            if self._world.scaler:
                yield S.SECOND_SCALER
            self._begin(Scaler(*astuple(op)))

    def _change(self, op: ops.Op) -> Iterator[S]:
        if isinstance(op, ops.SwitchScaler):
            yield S.TWO_SCALERS
            left = self._scaler, self._scaled_lately, self._as_unscaled
            (self._scaler, self._scaled_lately, self._as_unscaled), self._other = self._other, left
        if isinstance(op, ops.ReplaceOptimizer | ops.NewOptimizer):
            self._renewals[op.optimizer] = self._renewals.get(op.optimizer, 0) + 1
        if isinstance(op, ops.ReplaceOptimizer | ops.NewOptimizer | ops.AddParameters):
            if op.optimizer in self._as_unscaled:
                yield S.CHANGED_OPTIMIZER
        elif isinstance(op, ops.ReplaceParameter) and self._as_unscaled:
            yield S.CHANGED_OPTIMIZER

    def _call(self, op: ops.ScalerOp, before: Observation, after: Observation) -> Iterator[S]:
        mid_iteration = None
        match op:
            case ops.Backward() | ops.BackwardSum() | ops.BackwardLoss() | ops.Scale():
                yield from self._scaling(op)
                mid_iteration = S.SCALING_AFTER_STEP
            case ops.Unscale():
                yield from self._unscale(op.optimizer, before, after)
            case ops.Step():
                yield from self._step(op.optimizer, before, after)
            case ops.Update():
                yield from self._update(after)
            case ops.UpdateTo():
                yield S.MANUAL_UPDATE
                yield from numbers.of_new_scale(op.scale)
                if self._scaler.optimizers:
                    yield S.MANUAL_UPDATE_MID_ITERATION
                self._scaler, self._scaled_lately = self._scaler.update_to(op.scale), False
            case ops.Load() | ops.Restore() | ops.Save():
                yield from self._load(op)
                mid_iteration = S.LOAD_MID_ITERATION
            case _:
                yield S.SETTERS
                if not isinstance(op, ops.GetSettings):
                    setting: dict[str, Any] = {op.kind.removeprefix("set_"): op.value}
                    yield from numbers.of_settings(**setting)
                    self._scaler = replace(self._scaler, **setting)
                mid_iteration = S.SETTER_MID_ITERATION
        if mid_iteration and self._scaler.optimizers:
            yield mid_iteration

    def _scaling(self, op: ops.Op) -> Iterator[S]:
        self._scaler, self._scaled_lately = self._scaler.start(), True
        yield S.SCALED_OUTPUT if isinstance(op, ops.Scale) else S.BACKWARD
        if isinstance(op, ops.BackwardSum):
            yield S.SUM_OF_LOSSES
        if isinstance(op, ops.Scale) and op.dtype != "float32":
            yield S.SCALED_OTHER_DTYPE
        if isinstance(op, ops.Backward) and any(
            self._world.parameters[name].dtype == "float64" for name in op.gradients
        ):
            yield S.FLOAT64_GRADIENT

    def _load(self, op: ops.Load | ops.Restore | ops.Save) -> Iterator[S]:
        yield S.LOAD
        if isinstance(op, ops.Load):
            yield from numbers.of_load(op)
            self._scaler = self._scaler.load(asdict(op) | {"_growth_tracker": op.growth_tracker})
        elif isinstance(op, ops.Restore):
            yield S.RESTORE if self._saved else S.EMPTY_STATE
            self._scaler = self._scaler.load(self._saved) if self._saved else self._scaler

    def _unscale(self, optimizer: str, before: Observation, after: Observation) -> Iterator[S]:
        stage = self._scaler.progress(self._key(optimizer)).stage
        if stage is Stage.READY:
            yield S.UNSCALE
            yield from self._unscaling(optimizer, before, after)
        else:
            yield S.SECOND_UNSCALE
            if stage is Stage.STEPPED:
                yield S.UNSCALE_AFTER_STEP

    def _unscaling(
        self, optimizer: str, before: Observation, after: Observation, is_fused: bool = False
    ) -> Iterator[S]:
        held = self._world.held_by(optimizer)
        present = [name for name in held if name in before.gradients]
        yield from numbers.of_holdings(self._world, optimizer, before)
        if not present and not is_fused:
            yield S.NO_GRADIENTS
        if self._scaler.optimizers or self._as_unscaled.keys() - {optimizer}:
            yield S.SEVERAL_OPTIMIZERS
        if not is_fused and any(self._world.parameters[n].dtype == "float16" for n in present):
            yield S.FLOAT16_GRADIENT
            return
        yield from numbers.of_unscaling(self._scaler.scale, held, before, after)
        if not self._scaled_lately:
            yield S.STEP_WITHOUT_SCALING
        # A gradient that is listed twice is checked again, once multiplied.
        twice = [name for name in present if held.count(name) > 1 and not is_fused]
        checked = [(after if name in twice else before).gradients[name] for name in present]
        finite = all(math.isfinite(value) for values in checked for value in values)
        found = Found.NOTHING if not present else Found.FINITE if finite else Found.OVERFLOW
        if not finite:
            yield S.SKIPPED_GRADIENTS
        self._scaler = self._scaler.unscaled(self._key(optimizer), found)
        self._as_unscaled[optimizer] = _text(held, after)

    def _step(self, optimizer: str, before: Observation, after: Observation) -> Iterator[S]:
        progress = self._scaler.progress(key := self._key(optimizer))
        if progress.stage is Stage.STEPPED:
            yield S.SECOND_STEP
            return
        is_fused = optimizer in self._world.kinds and self._world.kinds[optimizer].fused
        if is_fused:
            yield S.FUSED_STEP
            yield from [S.FUSED_AFTER_UNSCALE] * (progress.stage is Stage.UNSCALED)
        if progress.stage is Stage.READY:
            yield from self._unscaling(optimizer, before, after, is_fused)
        elif progress.found is Found.NOTHING and not is_fused:
            yield from (S.NO_GRADIENTS, S.MISSING_GRADIENT)
        else:
            yield S.UNSCALE
            if len(self._scaler.optimizers) > 1:
                yield S.SEVERAL_OPTIMIZERS
            if self._as_unscaled[optimizer] != _text(self._world.held_by(optimizer), before):
                yield S.GRADIENT_CHANGED_AFTER_UNSCALE
        found = self._scaler.progress(key).found
        if is_fused or found is not Found.NOTHING:
            self._scaler = self._scaler.stepped(key)
            if found is Found.OVERFLOW:
                yield from (S.SKIPPED_STEP, S.SKIPPED_GRADIENTS)
                return
            yield S.CLEAN_STEP
            if self._scaler.skips.consecutive:
                yield S.CLEAN_AFTER_OVERFLOW

    def _update(self, after: Observation) -> Iterator[S]:
        scaler = self._scaler
        if scaler.worst_found is Found.NOTHING:
            yield S.UPDATE_WITHOUT_CHECK
            return
        checked = (p for p in scaler.optimizers.values() if p.found is not Found.NOTHING)
        if any(progress.stage is not Stage.STEPPED for progress in checked):
            yield S.UPDATE_WITHOUT_STEP
        if scaler.skips.consecutive:
            is_overflow = scaler.worst_found is Found.OVERFLOW
            yield S.REPEATED_OVERFLOW if is_overflow else S.CLEAN_AFTER_OVERFLOW
        self._scaler, self._scaled_lately = scaler.update(), False
        if after.scale is not None:  # the oracle may follow another schedule than torch's
            self._scaler = replace(self._scaler, scale=after.scale)
        yield from numbers.of_update(scaler, scaler.scale, self._scaler.scale)


_NEEDS_A_START = ops.Step | ops.Unscale | ops.Update | ops.UpdateTo


def _text(held: list[str], observation: Observation) -> str:
    return repr([observation.gradients.get(name) for name in held])
