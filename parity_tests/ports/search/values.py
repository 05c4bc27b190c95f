"""These are the values of random programs. Default settings hide faults, so edges are the rule."""

import math
from collections.abc import Sequence
from itertools import cycle, islice
from random import Random
from typing import Any, Literal, TypeVar, get_args

from parity_tests.protocol import ops
from python_ref.state.floats import FLOAT32_MAX

T = TypeVar("T")
INF, NAN = math.inf, math.nan

_USUAL_SCALES = [4.0, 1.0, 2.0, 3.0, 0.5, 0.1, 1000.0, 2049.0, 65536.0, 2.0**24, 1e10]
_EXTREME_SCALES = [2.0**127, 2.0**126, FLOAT32_MAX, 2.0**-126, 2.0**-127, 2.0**-128, 1e-45]
_INTERVALS = [1, 2, 3, 4, 1, 2, 3, 5, 9, 33, 2000, 70_000, 2**31 - 1, 0, -1]
_TRACKERS = [0, 1, 2, 3, 4, 8, 32, 1998, 1999, 69_999, 2**24 + 1, -1, -2]
_RUN_LENGTHS = [1, 2, 3, 1, 2, 3, 4, 5, 2, 3, 4, 6, 9, 12, 1, 2, 3, 40]
_SHAPES = [(1,), (2,), (3,), (), (0,), (2, 3), (3, 1), (2, 2, 2), (7,), (8,), (17,), (33,), (70,)]
_DTYPES: Sequence[ops.Dtype] = get_args(ops.Dtype)
_PARAMETER_DTYPES: Sequence[Any] = [*["float32"] * 5, *["float64", "bfloat16"] * 2, "float16"]
_PATTERNS = [
    (1.0,), (0.25, -0.5), (0.1, -0.7, 1.3, 5.0, -11.0), (1 / 3, 7.0, 1e-3), (1e-3, -1e-5),
    (0.0,), (-0.0, 1.0), (3e38,), (1e30, -2e25), (1e-30, 1e-42), (1000.0, 60000.0),
]  # fmt: skip
_ODD_VALUES = [*[INF, -INF, NAN] * 2, FLOAT32_MAX, -3e38, 1e300, 1e-45, -0.0, 70000.0]


class Dice(Random):
    def pick(self, *options: T) -> T:
        return self.choice(options)

    def one_in(self, times: int) -> bool:
        return self.randrange(times) == 0

    # Degenerate scales and factors are rare, because a scaler never recovers from them.

    def scale(self) -> float:
        if self.one_in(8):
            return self.pick(0.0, -0.0, -4.0, -3.0, INF, -INF, NAN, 1e-50)
        drawn = [math.ldexp(1, self.randint(-149, 127)), self.uniform(1e-3, 1e6)]
        return self.choice(self.pick(_USUAL_SCALES, _USUAL_SCALES, _EXTREME_SCALES, drawn))

    def growth_factor(self) -> float:
        if self.one_in(8):
            return self.pick(1.0, 0.5, 0.0, -2.0, INF, NAN, 1e300)
        usual = self.pick(2.0, 2.0, 1.1, 4.0, 1.5, 3.0, 1.0000001, 1 + 2**-40, 1e10)
        return self.uniform(1.01, 10) if self.one_in(3) else usual

    def backoff_factor(self) -> float:
        if self.one_in(8):
            return self.pick(1.0, 4.0, 0.0, -0.5, -INF, NAN, 1e-300)
        usual = self.pick(0.5, 0.5, 0.3, 0.9, 0.25, 0.75, 0.9999999, 1 - 2**-40, 1e-10)
        return self.uniform(0.01, 0.99) if self.one_in(3) else usual

    def interval(self) -> int:
        return self.choice(_INTERVALS)

    def run_length(self) -> int:
        return self.choice(_RUN_LENGTHS)

    def scaler(self) -> ops.NewScaler:
        return ops.NewScaler(*self._settings(), enabled=not self.one_in(16))

    def load(self) -> ops.Load:
        return ops.Load(*self._settings(), self.choice(_TRACKERS), extra_key=self.one_in(4))

    def optimizer(self, name: str = ops.OPTIMIZER) -> ops.NewOptimizer:
        return ops.NewOptimizer(name, self.one_in(3), self.one_in(4), 0 if self.one_in(12) else 1)

    def parameter(self, name: str) -> ops.AddParameters:
        dtype = self.choice(_PARAMETER_DTYPES)
        place = self.choice("aaabbc"), self.randint(0, 2)
        return ops.AddParameters([name], *place, dtype, self.choice(_SHAPES), self.one_in(9))

    def gradients(self, *sizes: int, is_plain: bool = False) -> list[list[float]]:
        """Returns tensors with a repeating pattern, and often with one odd value somewhere."""
        stream = cycle((0.25, -0.5) if is_plain else self.choice(_PATTERNS))
        tensors = [list(islice(stream, size)) for size in sizes]
        if any(sizes) and not is_plain and self.one_in(2):
            tensor = self.choice([tensor for tensor in tensors if tensor])
            tensor[self.pick(-1, self.randrange(len(tensor)))] = self.choice(_ODD_VALUES)
        return tensors

    def device(self) -> ops.Device:
        return "cuda" if self.one_in(4) else "cpu"

    def low_precision(self) -> Literal["float16", "bfloat16"]:
        return "float16" if self.one_in(2) else "bfloat16"

    def cache_flag(self) -> bool | None:
        return self.pick(None, None, None, True, False)

    def entry(self) -> ops.Enter:
        dtype = self.pick(None, self.low_precision(), self.low_precision(), self.choice(_DTYPES))
        return ops.Enter(self.device(), dtype, not self.one_in(4), self.cache_flag())

    def _settings(self) -> tuple[float, float, float, int]:
        return self.scale(), self.growth_factor(), self.backoff_factor(), self.interval()
