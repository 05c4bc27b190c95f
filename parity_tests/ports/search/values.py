"""The values that the machines draw. Default settings hide faults, so edges are the rule here."""

import math
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, get_args

from hypothesis import strategies as st

from parity_tests.protocol import ops
from python_ref.state.floats import FLOAT32_MAX

INF, NAN = math.inf, math.nan


def one_in(times: int) -> st.SearchStrategy[bool]:
    return st.sampled_from([*[False] * (times - 1), True])


def _mostly(common: st.SearchStrategy[float], rare: list[float]) -> st.SearchStrategy[float]:
    # Degenerate values are rare because a scaler never recovers from them.
    return one_in(8).flatmap(lambda is_rare: st.sampled_from(rare) if is_rare else common)


def _favouring(names: object, favourites: list[str | None]) -> st.SearchStrategy[Any]:
    return st.sampled_from([*favourites, *get_args(names)])


powers_of_two = st.integers(-149, 127).map(lambda exponent: 2.0**exponent)
scales = _mostly(
    st.sampled_from([4.0, 1.0, 2.0, 3.0, 0.5, 0.1, 1000.0, 2049.0, 65536.0, 2.0**24, 1e10])
    | st.sampled_from([2.0**127, 2.0**126, FLOAT32_MAX, 2.0**-126, 2.0**-127, 2.0**-128, 1e-45])
    | powers_of_two
    | st.floats(1e-3, 1e6),
    rare=[0.0, -0.0, -4.0, -3.0, INF, -INF, NAN, 1e-50],
)
model_scales = st.sampled_from([65536.0, 32768.0, 2.0**20, 1024.0, 1000.0, 3.0, 1.0])
growth_factors = _mostly(
    st.sampled_from([2.0, 1.1, 4.0, 1.5, 3.0, 1.0000001, 1 + 2**-40, 1e10]) | st.floats(1.01, 10),
    rare=[1.0, 0.5, 0.0, -2.0, INF, NAN, 1e300],
)
backoff_factors = _mostly(
    st.sampled_from([0.5, 0.3, 0.9, 0.25, 0.75, 0.9999999, 1 - 2**-40, 1e-10])
    | st.floats(0.01, 0.99),
    rare=[1.0, 4.0, 0.0, -0.5, -INF, NAN, 1e-300],
)
intervals = st.sampled_from([1, 2, 3, 4, 1, 2, 3, 5, 9, 33, 2000, 70_000, 2**31 - 1, 0, -1])
trackers = st.sampled_from([0, 1, 2, 3, 4, 8, 32, 1998, 1999, 69_999, 2**24 + 1, -1, -2])
run_lengths = st.sampled_from([1, 2, 3, 1, 2, 3, 4, 5, 2, 3, 4, 6, 9, 12, 1, 2, 3, 40])
# Chooses among whatever exists at the time, modulo how many there are.
choices = st.integers(0, 71)

shapes = st.sampled_from(
    [(1,), (2,), (3,), (), (0,), (2, 3), (3, 1), (2, 2, 2), (7,), (8,), (17,), (33,), (70,)]
)
parameter_dtypes = _favouring(ops.ParameterDtype, ["float32", "float32", "float64", "bfloat16"] * 2)
loss_dtypes: st.SearchStrategy[ops.Dtype] = st.sampled_from(
    ["float32", "float16", "bfloat16", "float64", "int64"]
)
layouts: st.SearchStrategy[ops.Layout] = st.sampled_from(get_args(ops.Layout))
region_dtypes = _favouring(ops.Dtype, [None, "float16", "bfloat16"] * 4)
devices: st.SearchStrategy[ops.Device] = st.sampled_from(["cpu", "cpu", "cpu", "cuda"])
operators = _favouring(ops.Operator, ["matmul"] * 10)
cache_flags = st.sampled_from([None, None, None, True, False])


@dataclass(frozen=True)
class Ending:
    """How an iteration steps its optimizers."""

    last_optimizer_first: bool
    unscales_first: bool


endings = st.sampled_from(
    [Ending(order, unscales) for unscales in (False, False, True) for order in (False, True)]
)


@dataclass(frozen=True)
class Gradients:
    """Values for tensors of any size: a repeating pattern, with one odd value somewhere."""

    pattern: tuple[float, ...]
    odd: float | None
    position: int

    def of_sizes(self, sizes: list[int]) -> list[list[float]]:
        stream = cycle(self.pattern)
        tensors = [list(islice(stream, size)) for size in sizes]
        filled = [tensor for tensor in tensors if tensor]
        if self.odd is not None and filled:
            tensor = filled[self.position % len(filled)]
            tensor[-1 - self.position // len(filled) % len(tensor)] = self.odd
        return tensors


_patterns = st.sampled_from(
    [
        (1.0,), (0.25, -0.5), (0.1, -0.7, 1.3, 5.0, -11.0), (1 / 3, 7.0, 1e-3), (1e-3, -1e-5),
        (0.0,), (-0.0, 1.0), (3e38,), (1e30, -2e25), (1e-30, 1e-42), (1000.0, 60000.0),
    ]
)  # fmt: skip
_odd_values = st.sampled_from(
    [*[None] * 9, *[INF, -INF, NAN] * 2, FLOAT32_MAX, -3e38, 1e300, 1e-45, -0.0, 70000.0]
)
gradients = st.builds(Gradients, _patterns, _odd_values, choices)
