"""The situations that lie in values: of gradients, scales and factors."""

import math
from collections.abc import Iterator
from itertools import chain

from parity_tests.cases.situation import Situation as S
from parity_tests.protocol import ops
from parity_tests.protocol.answers import Observation
from parity_tests.protocol.world import World
from python_ref.state.floats import SMALLEST_NORMAL, float32
from python_ref.state.scaler import Found, Scaler

_HUGE = 1e18  # from here on, a float32 sum or norm of finite values can overflow
_TINY = 1e-18
_FLOAT16_MAX = 65504


def is_power_of_two(value: float) -> bool:
    return abs(math.frexp(value)[0]) == 0.5


def is_ordinary(value: float) -> bool:
    return 0 < value < math.inf


def of_scale(scale: float) -> Iterator[S]:
    if not is_ordinary(scale):
        yield S.DEGENERATE_SCALE
    if scale < 1:
        yield S.SMALL_SCALE
    if 0 < scale < SMALLEST_NORMAL:
        yield S.SUBNORMAL_SCALE


def of_new_scale(scale: float) -> Iterator[S]:
    yield from of_scale(scale)
    if math.isfinite(scale) and float32(scale) != scale:
        yield S.INEXACT_SCALE


def of_settings(
    growth_factor: float = 2.0, backoff_factor: float = 0.5, growth_interval: int = 1
) -> Iterator[S]:
    if not (1 < growth_factor < math.inf and 0 < backoff_factor < 1 and growth_interval > 0):
        yield S.UNUSUAL_SETTING
    if not (is_power_of_two(growth_factor) and is_power_of_two(backoff_factor)):
        yield S.ODD_FACTOR


def of_load(op: ops.Load) -> Iterator[S]:
    yield from of_new_scale(op.scale)
    yield from of_settings(op.growth_factor, op.backoff_factor, op.growth_interval)
    if op.growth_tracker < 0:
        yield S.NEGATIVE_TRACKER
    if op.growth_tracker >= op.growth_interval:
        yield S.TRACKER_PAST_INTERVAL


def of_update(scaler: Scaler, scale: float, new_scale: float) -> Iterator[S]:
    if scaler.worst_found is Found.OVERFLOW:
        yield S.BACKOFF
        yield from of_settings(backoff_factor=scaler.backoff_factor)
        if scaler.tracker:
            yield S.OVERFLOW_AFTER_CLEAN
    elif scaler.position.is_due or new_scale > scale:  # a profile may count otherwise
        yield S.GROWTH
        yield from of_settings(growth_factor=scaler.growth_factor)
        if not math.isfinite(float32(scale * scaler.growth_factor)):
            yield S.GROWTH_OVERFLOWS
        elif new_scale == scale != 0 and scaler.growth_factor != 1:
            yield S.UNUSUAL_SETTING
    else:
        yield S.CLEAN_UPDATE
        if scaler.tracker >= scaler.growth_interval:
            yield S.TRACKER_PAST_INTERVAL
    if 0 < scale < SMALLEST_NORMAL or 0 < new_scale < SMALLEST_NORMAL:
        yield S.SUBNORMAL_SCALE
    if new_scale < 1:
        yield S.UPDATE_BELOW_ONE
    if new_scale > 65536:
        yield S.LARGE_SCALE


def of_holdings(world: World, optimizer: str, before: Observation) -> Iterator[S]:
    held = world.held_by(optimizer)
    present = [name for name in held if name in before.gradients]
    if len(present) > 1:
        yield S.SEVERAL_PARAMETERS
    if len(present) < len(held):
        yield S.MISSING_GRADIENT
    if len(world.optimizers[optimizer]) > 1:
        yield S.SEVERAL_GROUPS
    if optimizer in world.kinds and not world.kinds[optimizer].rate:
        yield S.RATE_OF_ZERO
    if before.buffer:
        yield S.SHARED_BUFFER
    everywhere = [name for other in world.optimizers for name in world.held_by(other)]
    for name in present:
        parameter = world.parameters[name]
        kinds = {
            S.SHARED_PARAMETER: everywhere.count(name) > 1,
            S.FROZEN_PARAMETER: parameter.frozen,
            S.SEVERAL_VALUES: len(before.gradients[name]) > 1,
            S.ODD_SHAPE: len(parameter.shape) != 1 or not before.gradients[name],
            S.EMPTY_GRADIENT: not before.gradients[name],
            S.FLOAT64_GRADIENT: parameter.dtype == "float64",
            S.BFLOAT16_GRADIENT: parameter.dtype == "bfloat16",
            S.STRIDED_GRADIENT: parameter.layout in ("strided", "transposed"),
            S.SPARSE_GRADIENT: parameter.layout == "sparse",
        }
        yield from (kind for kind, holds in kinds.items() if holds)


def of_unscaling(
    scale: float, held: list[str], before: Observation, after: Observation
) -> Iterator[S]:
    if is_ordinary(abs(scale)) and not is_power_of_two(scale):
        yield S.ODD_SCALE
    pairs = chain.from_iterable(
        zip(before.gradients[name], after.gradients[name], strict=True)
        for name in held
        if name in before.gradients
    )
    for scaled, unscaled in set(pairs):
        if math.isnan(scaled):
            yield S.NAN_GRADIENT
        elif scaled == -math.inf:
            yield S.NEGATIVE_INFINITY
        elif scaled < math.inf:
            if not math.isfinite(unscaled):
                yield S.UNSCALING_OVERFLOWS
            if abs(scaled) > _FLOAT16_MAX:
                yield S.GRADIENT_BEYOND_FLOAT16
            if abs(scaled) > _HUGE or _HUGE < abs(unscaled) < math.inf:
                yield S.HUGE_GRADIENT
            if min(abs(scaled), abs(unscaled)) < _TINY:
                yield S.TINY_GRADIENT
