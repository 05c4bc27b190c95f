"""The situations that lie in values: of gradients, scales and factors."""

import math
import struct
from collections.abc import Iterator
from itertools import chain

from parity_tests.cases.situation import Situation as S
from parity_tests.harness.bench import FLOAT32_MAX, Bench
from parity_tests.protocol.answers import Observation

_SMALLEST_NORMAL = 2.0**-126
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
    if 0 < scale < _SMALLEST_NORMAL:
        yield S.SUBNORMAL_SCALE


def of_new_scale(scale: float) -> Iterator[S]:
    yield from of_scale(scale)
    if abs(scale) <= FLOAT32_MAX and struct.unpack("f", struct.pack("f", scale))[0] != scale:
        yield S.INEXACT_SCALE


def of_settings(growth: float = 2.0, backoff: float = 0.5, interval: int = 1) -> Iterator[S]:
    if not (1 < growth < math.inf and 0 < backoff < 1 and interval > 0):
        yield S.UNUSUAL_SETTING
    if not (is_power_of_two(growth) and is_power_of_two(backoff)):
        yield S.ODD_FACTOR


def of_holdings(bench: Bench, optimizer: str, before: Observation) -> Iterator[S]:
    held = bench.held_by(optimizer)
    present = [name for name in held if name in before.gradients]
    if len(present) > 1:
        yield S.SEVERAL_PARAMETERS
    if len(present) < len(held):
        yield S.MISSING_GRADIENT
    if len(bench.optimizers[optimizer]) > 1:
        yield S.SEVERAL_GROUPS
    everywhere = [name for other in bench.optimizers for name in bench.held_by(other)]
    for name in present:
        parameter = bench.parameters[name]
        kinds = {
            S.SHARED_PARAMETER: everywhere.count(name) > 1,
            S.FROZEN_PARAMETER: parameter.frozen,
            S.SEVERAL_VALUES: len(before.gradients[name]) > 1,
            S.ODD_SHAPE: len(parameter.shape) != 1 or not before.gradients[name],
            S.FLOAT64_GRADIENT: parameter.dtype == "float64",
            S.BFLOAT16_GRADIENT: parameter.dtype == "bfloat16",
            S.STRIDED_GRADIENT: parameter.layout in ("strided", "transposed"),
            S.SPARSE_GRADIENT: parameter.layout == "sparse",
        }
        yield from (kind for kind, holds in kinds.items() if holds)


def of_unscaling(held: list[str], before: Observation, after: Observation) -> Iterator[S]:
    if before.scale and is_ordinary(abs(before.scale)) and not is_power_of_two(before.scale):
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
