"""State machines whose rules write programs. They draw legal and illegal calls alike.

A machine only writes. Its program then runs on all subjects in one batch and is compared op by
op, which is many times quicker than a round trip for each rule.
"""

import math
from collections.abc import Callable, Set
from typing import Literal

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from parity_tests.harness.bench import Bench
from parity_tests.harness.search import values
from parity_tests.harness.search.values import Gradients, choices, one_in_four
from parity_tests.protocol import ops
from parity_tests.protocol.features import Feature, needs

_new_scalers = st.builds(
    ops.NewScaler,
    values.scales,
    values.growth_factors,
    values.backoff_factors,
    values.intervals,
    st.sampled_from([*[True] * 15, False]),
)
_loads = st.builds(
    ops.Load,
    values.scales,
    values.growth_factors,
    values.backoff_factors,
    values.intervals,
    values.trackers,
    one_in_four,
)
_setters = (
    st.builds(ops.SetGrowthFactor, values.growth_factors)
    | st.builds(ops.SetBackoffFactor, values.backoff_factors)
    | st.builds(ops.SetGrowthInterval, values.intervals)
)
_additions = st.tuples(
    st.sampled_from("aaabbc"), st.integers(0, 2), values.parameter_dtypes, values.shapes, choices
)
_entries = st.builds(
    ops.Enter,
    values.devices,
    values.region_dtypes,
    st.sampled_from([True, True, True, False]),
    values.cache_flags,
)
_low_precision: st.SearchStrategy[Literal["float16", "bfloat16"]] = st.sampled_from(
    ["float16", "bfloat16"]
)
_Addition = tuple[str, int, ops.ParameterDtype, tuple[int, ...], int]
_MOST_PARAMETERS = 7


class ProgramMachine(RuleBasedStateMachine):
    STEPS = 20

    def __init__(self, offers: Set[Feature], deliver: Callable[[ops.Program], None]) -> None:
        super().__init__()
        self.bench = Bench()
        self._offers, self._deliver = offers, deliver
        self._program: ops.Program = []

    def emit(self, *calls: ops.Op) -> None:
        """Appends those that are offered and make sense here, so that rules need not ask."""
        self._program += (op for op in calls if needs(op) <= self._offers and self.bench.admit(op))

    def teardown(self) -> None:
        self._deliver(self._program)

    def parameter(self, choice: int) -> str:
        return list(self.bench.parameters)[choice % len(self.bench.parameters)]

    def optimizer(self, choice: int) -> str:
        return list(self.bench.optimizers)[choice % len(self.bench.optimizers)]

    def finish_iteration(self, manner: int) -> None:
        """Steps every optimizer, in either order, with or without unscaling first; then updates."""
        optimizers = list(self.bench.optimizers)[:: -1 if manner % 2 else 1]
        if manner % 3 == 2:
            self.emit(*map(ops.Unscale, optimizers))
        self.emit(*map(ops.Step, optimizers), ops.Update())


class ScalerMachine(ProgramMachine):
    @initialize(scaler=_new_scalers, additions=st.lists(_additions, max_size=4))
    def set_up(self, scaler: ops.NewScaler, additions: list[_Addition]) -> None:
        self.emit(scaler)
        if self.bench.scaler is None:
            self.emit(ops.NewScaler(scaler.init_scale, growth_interval=scaler.growth_interval))
        for addition in additions:
            self.add_parameter(addition)

    @rule(gradients=values.gradients, manner=choices)
    def iteration(self, gradients: Gradients, manner: int) -> None:
        self.emit(ops.ZeroGrad())
        self.backward(gradients, spared=manner if manner % 5 == 4 else None)
        self.finish_iteration(manner)

    @rule(length=values.run_lengths, odd=st.sampled_from([None, None, math.inf]), manner=choices)
    def run_of_iterations(self, length: int, odd: float | None, manner: int) -> None:
        for _ in range(length):
            self.iteration(Gradients((0.25, -0.5), odd, manner), manner % 4)

    @rule(gradients=values.gradients, layout=values.layouts, choice=choices)
    def iteration_with_a_layout(
        self, gradients: Gradients, layout: ops.Layout, choice: int
    ) -> None:
        self.emit(ops.ZeroGrad())
        self.backward(Gradients((0.25, -0.5), None, 0), spared=None)
        self.set_gradient(gradients, layout, choice)
        self.finish_iteration(choice // 7)

    @rule(gradients=values.gradients, choice=choices)
    def half_an_iteration(self, gradients: Gradients, choice: int) -> None:
        self.emit(ops.ZeroGrad())
        self.backward(gradients, spared=None)
        self.emit((ops.Step if choice < 36 else ops.Unscale)(self.optimizer(choice)))

    @rule(gradients=values.gradients, spared=st.none() | choices)
    def backward(self, gradients: Gradients, spared: int | None) -> None:
        left_out = None if spared is None else self.parameter(spared)
        sizes = {
            name: parameter.size
            for name, parameter in self.bench.parameters.items()
            if parameter.takes_backward and name != left_out
        }
        self.emit(
            ops.Backward(dict(zip(sizes, gradients.of_sizes([*sizes.values()]), strict=True)))
        )

    @rule(gradients=values.gradients, layout=values.layouts, choice=choices)
    def set_gradient(self, gradients: Gradients, layout: ops.Layout, choice: int) -> None:
        name = self.parameter(choice)
        parameter = self.bench.parameters[name]
        if layout == "sparse" and len(parameter.shape) == 1 and parameter.size:
            indices = tuple(i // 2 % parameter.size for i in range(choice % 5))  # with duplicates
            self.emit(ops.SetGradient(gradients.of_sizes([len(indices)])[0], name, layout, indices))
            return
        if layout != "dense":
            layout = "transposed" if len(parameter.shape) == 2 and choice % 3 else "strided"
        self.emit(ops.SetGradient(gradients.of_sizes([parameter.size])[0], name, layout))

    @rule(choice=choices)
    def step(self, choice: int) -> None:
        self.emit(ops.Step(self.optimizer(choice)))

    @rule(choice=choices)
    def unscale(self, choice: int) -> None:
        self.emit(ops.Unscale(self.optimizer(choice)))

    @rule()
    def update(self) -> None:
        self.emit(ops.Update())

    @rule(call=_setters | st.builds(ops.UpdateTo, values.scales), look=st.booleans())
    def adjust(self, call: ops.Op, look: bool) -> None:
        self.emit(call)
        if look:
            self.emit(ops.GetSettings())

    @rule(call=_loads | st.sampled_from([ops.Save(), ops.Restore()]))
    def save_or_load(self, call: ops.Op) -> None:
        self.emit(call)

    @rule(scaler=st.just(ops.NewScaler()) | _new_scalers, resumes=st.booleans())
    def replace_scaler(self, scaler: ops.NewScaler, resumes: bool) -> None:
        if resumes:
            self.emit(ops.Save(), scaler, ops.Restore())
        else:
            self.emit(scaler)

    @rule(gradients=values.gradients, dtype=values.loss_dtypes, size=st.integers(0, 3))
    def scale(self, gradients: Gradients, dtype: ops.Dtype, size: int) -> None:
        if dtype == "int64":  # casting inf to an integer is undefined
            gradients = Gradients((3.0, -1.0), None, 0)
        self.emit(ops.Scale(gradients.of_sizes([size or 1])[0], dtype, scalar=size == 0))

    @rule(addition=_additions)
    def add_parameter(self, addition: _Addition) -> None:
        optimizer, group, dtype, shape, choice = addition
        count = len(self.bench.parameters)
        name = self.parameter(choice // 8) if choice % 8 == 7 else f"q{count}"  # shared, or new
        if count < _MOST_PARAMETERS:
            self.emit(ops.AddParameters([name], optimizer, group, dtype, shape, choice % 9 == 8))

    @rule(choice=choices, change=st.integers(0, 3))
    def change_the_optimizer(self, choice: int, change: int) -> None:
        name = self.parameter(choice)
        changes: list[ops.Op] = [
            ops.ReplaceParameter(name),
            ops.ReplaceOptimizer(self.optimizer(choice)),
            ops.ClearGradient(name),
            ops.ZeroGrad(),
        ]
        self.emit(changes[change])


class AutocastMachine(ProgramMachine):
    @rule(entry=_entries)
    def enter(self, entry: ops.Enter) -> None:
        self.emit(entry)

    @rule(entry=_entries, exception=one_in_four)
    def whole_region(self, entry: ops.Enter, exception: bool) -> None:
        self.emit(entry, ops.Probe(), ops.Bump(), ops.Exit(exception), ops.Probe())

    @rule(entries=st.lists(_entries, min_size=1, max_size=3), times=values.run_lengths)
    def nest_deeply(self, entries: list[ops.Enter], times: int) -> None:
        self.emit(*(entries * times)[:40])

    @rule(device=values.devices, dtype=_low_precision, flags=st.integers(0, 15))
    def prepare_then_enter(self, device: ops.Device, dtype: ops.Dtype, flags: int) -> None:
        arguments = (device, dtype, flags % 4 != 3, flags < 8)
        between = ops.Exit() if flags % 2 else ops.Enter(dtype="float16", cache_enabled=False)
        self.emit(ops.Prepare(*arguments), between, ops.Enter(*arguments))

    @rule(exception=one_in_four)
    def leave(self, exception: bool) -> None:
        self.emit(ops.Exit(exception))

    @rule(exception=one_in_four)
    def leave_all(self, exception: bool) -> None:
        self.emit(*[ops.Exit(exception)] * self.bench.depth)

    @rule(operator=values.operators, bumps=st.booleans())
    def probe(self, operator: ops.Operator, bumps: bool) -> None:
        self.emit(ops.Probe(operator))
        if bumps:
            self.emit(ops.Bump(), ops.Probe())

    @rule(
        call=st.just(ops.ClearCache())
        | st.builds(ops.SetFlags, values.devices, _low_precision, st.booleans(), st.booleans())
    )
    def go_behind_its_back(self, call: ops.Op) -> None:
        self.emit(call)

    @rule()
    def switch_thread(self) -> None:
        self.emit(ops.SwitchThread())

    def teardown(self) -> None:
        self.leave_all(exception=False)
        super().teardown()


class ModelMachine(ProgramMachine):
    """Both together. The scales are those at which a float16 backward pass really overflows."""

    STEPS = 12

    @initialize(
        scale=values.model_scales,
        factors=st.sampled_from([(2.0, 0.5), (1.1, 0.3), (16.0, 0.125)]),
        interval=st.integers(1, 4),
        second=st.sampled_from("ab"),
    )
    def set_up(
        self, scale: float, factors: tuple[float, float], interval: int, second: str
    ) -> None:
        self.emit(ops.NewScaler(scale, *factors, interval), ops.AddParameters(["q"], second))

    @rule(
        dtype=st.sampled_from(["float16", "float16", "bfloat16"]),
        cache=values.cache_flags,
        value=st.sampled_from([0.7, 0.3, 1.1, 0.01, -0.6, 3.0, 300.0, 1e5]),
        manner=choices,
    )
    def train(self, dtype: ops.Dtype, cache: bool | None, value: float, manner: int) -> None:
        layers = ("p", "q", "p")[: 2 + (manner % 5 == 4)]
        self.emit(ops.ZeroGrad())
        for _ in range(1 + (manner % 7 == 6)):  # accumulation
            self.emit(ops.Enter("cpu", dtype, True, cache), ops.Forward(value, layers))
            ending: list[ops.Op] = [ops.Exit(), ops.BackwardLoss()]
            self.emit(*ending[:: -1 if manner % 11 == 10 else 1])
        self.finish_iteration(manner)

    @rule(length=values.run_lengths, manner=choices)
    def train_on(self, length: int, manner: int) -> None:
        for _ in range(min(length, 6)):
            self.train("float16", None, 0.7, manner)

    @rule(entry=st.just(ops.Exit()) | _entries)
    def enter_or_leave_around_the_loop(self, entry: ops.Op) -> None:
        self.emit(entry)

    @rule(call=st.sampled_from([ops.Step(), ops.Unscale(), ops.Update(), ops.SwitchThread()]))
    def stray_call(self, call: ops.Op) -> None:
        self.emit(call)

    @rule()
    def fresh_weights(self) -> None:
        self.emit(ops.ReplaceParameter("p"), ops.ReplaceParameter("q"))
