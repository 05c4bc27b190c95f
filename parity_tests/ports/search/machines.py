"""State machines whose rules write programs. They draw legal and illegal calls alike.

A machine only writes. Its program then runs on all subjects in one batch and is compared op by
op, which is many times quicker than a round trip for each rule.
"""

import math
from collections.abc import Callable, Set
from operator import not_
from typing import Literal, NamedTuple

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from msgspec.structs import astuple, replace

from parity_tests.cases.case import iteration
from parity_tests.ports.search import values
from parity_tests.ports.search.values import Ending, Gradients, choices, endings, one_in
from parity_tests.protocol import ops
from parity_tests.protocol.features import Feature
from parity_tests.protocol.operands import OperandDtype, in_dtypes
from parity_tests.protocol.operator_samples import SAMPLES
from parity_tests.protocol.world import World

_new_scalers = st.builds(
    ops.NewScaler,
    values.scales,
    values.growth_factors,
    values.backoff_factors,
    values.intervals,
    one_in(16).map(not_),
)
_loads = st.builds(
    ops.Load,
    values.scales,
    values.growth_factors,
    values.backoff_factors,
    values.intervals,
    values.trackers,
    one_in(4),
)
_setters = (
    st.builds(ops.SetGrowthFactor, values.growth_factors)
    | st.builds(ops.SetBackoffFactor, values.backoff_factors)
    | st.builds(ops.SetGrowthInterval, values.intervals)
)
_additions = st.builds(
    ops.AddParameters,
    st.just([]),
    st.sampled_from("aaabbc"),
    st.integers(0, 2),
    values.parameter_dtypes,
    values.shapes,
    one_in(9),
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
_optimizers = st.builds(
    ops.NewOptimizer, momentum=one_in(3), fused=one_in(4), rate=st.sampled_from([*[1] * 11, 0])
)
_operand_dtypes = st.sampled_from(["float32", "float32", "float16", "bfloat16"])
# The cases have all operators. Here they meet nested regions, and other threads.
_COMMON_OPERATORS = ["linear", "conv1d", "scaled_dot_product_attention", "mse_loss", "cat", "relu"]
_mostly_none = st.sampled_from([*[None] * 28, *range(7)])  # or else one of the parameters
_mostly_true = one_in(4).map(not_)
_MOST_PARAMETERS = 7


class ProgramMachine(RuleBasedStateMachine):
    STEPS = 20

    def __init__(self, offers: Set[Feature], deliver: Callable[[ops.Program], None]) -> None:
        super().__init__()
        self.world = World()
        self._offers, self._deliver = offers, deliver
        self._program: ops.Program = []

    def emit(self, *calls: ops.Op) -> None:
        """Appends those that are offered and make sense here, so that rules need not ask."""
        self._program += (
            op for op in calls if ops.needs(op) <= self._offers and self.world.admit(op)
        )

    def teardown(self) -> None:
        self.emit(*[ops.Read()] * (not self.world.is_read), ops.LookAround())
        self._deliver(self._program)

    def parameter(self, choice: int) -> str:
        return list(self.world.parameters)[choice % len(self.world.parameters)]

    def optimizer(self, choice: int) -> str:
        return list(self.world.optimizers)[choice % len(self.world.optimizers)]

    def finish_iteration(self, ending: Ending) -> None:
        optimizers = list(self.world.optimizers)[:: -1 if ending.last_optimizer_first else 1]
        if ending.unscales_first:
            self.emit(*map(ops.Unscale, optimizers))
        self.emit(*map(ops.Step, optimizers), ops.Update())


class ScalerMachine(ProgramMachine):
    @initialize(
        scaler=_new_scalers,
        additions=st.lists(_additions, max_size=4),
        kind=_optimizers,
        is_unread=one_in(5),
    )
    def set_up(
        self,
        scaler: ops.NewScaler,
        additions: list[ops.AddParameters],
        kind: ops.NewOptimizer,
        is_unread: bool,
    ) -> None:
        self.emit(*[ops.StopReading()] * is_unread, scaler, kind)
        if self.world.scaler is None:
            self.emit(ops.NewScaler(scaler.init_scale, growth_interval=scaler.growth_interval))
        for addition in additions:
            self.add_parameter(addition, shared=None)

    @rule(gradients=values.gradients, spared=_mostly_none, ending=endings)
    def iteration(self, gradients: Gradients, spared: int | None, ending: Ending) -> None:
        self.emit(ops.ZeroGrad())
        self.backward(gradients, spared)
        self.finish_iteration(ending)

    @rule(
        length=values.run_lengths,
        overflow_at=st.sampled_from([*[None] * 48, *range(24)]),
        ending=endings,
    )
    def run_of_iterations(self, length: int, overflow_at: int | None, ending: Ending) -> None:
        odd = None if overflow_at is None else math.inf
        for _ in range(length):
            self.iteration(Gradients((0.25, -0.5), odd, overflow_at or 0), None, ending)

    @rule(gradients=values.gradients, layout=values.layouts, choice=choices, ending=endings)
    def iteration_with_a_layout(
        self, gradients: Gradients, layout: ops.Layout, choice: int, ending: Ending
    ) -> None:
        self.emit(ops.ZeroGrad())
        self.backward(Gradients((0.25, -0.5), None, 0), spared=None)
        self.set_gradient(gradients, layout, choice)
        self.finish_iteration(ending)

    @rule(gradients=values.gradients, call=st.sampled_from([ops.Step, ops.Unscale]), choice=choices)
    def half_an_iteration(
        self, gradients: Gradients, call: Callable[[str], ops.Op], choice: int
    ) -> None:
        self.emit(ops.ZeroGrad())
        self.backward(gradients, spared=None)
        self.emit(call(self.optimizer(choice)))

    @rule(gradients=values.gradients, spared=st.none() | choices)
    def backward(self, gradients: Gradients, spared: int | None) -> None:
        left_out = None if spared is None else self.parameter(spared)
        sizes = {
            name: parameter.size
            for name, parameter in self.world.parameters.items()
            if parameter.takes_backward and name != left_out
        }
        self.emit(
            ops.Backward(dict(zip(sizes, gradients.of_sizes([*sizes.values()]), strict=True)))
        )

    @rule(gradients=values.gradients, layout=values.layouts, choice=choices)
    def set_gradient(self, gradients: Gradients, layout: ops.Layout, choice: int) -> None:
        name = self.parameter(choice)
        parameter = self.world.parameters[name]
        if layout == "sparse" and parameter.shape and parameter.size:
            stored = (0, 0, 1, 1)[: gradients.position % 5]  # none to four, with duplicates
            indices = tuple(index % parameter.shape[0] for index in stored)
            (rows,) = gradients.of_sizes([len(indices) * math.prod(parameter.shape[1:])])
            self.emit(ops.SetGradient(rows, name, layout, indices))
            return
        if layout in ("sparse", "transposed"):
            layout = "transposed" if len(parameter.shape) == 2 else "strided"
        self.emit(ops.SetGradient(gradients.of_sizes([parameter.size])[0], name, layout))

    @rule(gradients=values.gradients)
    def backward_of_two_losses(self, gradients: Gradients) -> None:
        self.emit(ops.BackwardSum(*gradients.of_sizes([2])[0]))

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

    @rule(addition=_additions, shared=_mostly_none)
    def add_parameter(self, addition: ops.AddParameters, shared: int | None) -> None:
        if (count := len(self.world.parameters)) < _MOST_PARAMETERS:
            name = f"q{count}" if shared is None else self.parameter(shared)
            self.emit(replace(addition, names=[name]))

    @rule(scaler=_new_scalers)
    def switch_scaler(self, scaler: ops.NewScaler) -> None:
        self.emit(ops.SwitchScaler())
        if self.world.scaler is None:
            self.emit(scaler)
        if self.world.scaler is None:
            self.emit(ops.SwitchScaler())

    @rule(times=st.sampled_from([2, 5, 12]), gradient=st.sampled_from([0.25, 0.25, math.inf]))
    def repeat(self, times: int, gradient: float) -> None:
        self.emit(ops.Repeat(times, tuple(iteration(gradient))))

    @rule(gradients=values.gradients, ending=endings)
    def iteration_in_one_buffer(self, gradients: Gradients, ending: Ending) -> None:
        self.backward(gradients, spared=None)
        self.emit(ops.ShareBuffer())
        self.finish_iteration(ending)

    @rule(choice=choices, change=st.integers(0, 4), kind=_optimizers)
    def change_the_optimizer(self, choice: int, change: int, kind: ops.NewOptimizer) -> None:
        name = self.parameter(choice)
        changes: list[ops.Op] = [
            ops.ReplaceParameter(name),
            ops.ReplaceOptimizer(self.optimizer(choice)),
            replace(kind, optimizer=self.optimizer(choice)),
            ops.ClearGradient(name),
            ops.ZeroGrad(),
        ]
        self.emit(changes[change])


class AutocastMachine(ProgramMachine):
    @rule(entry=_entries)
    def enter(self, entry: ops.Enter) -> None:
        self.emit(entry)

    @rule(entry=_entries, exception=one_in(4))
    def whole_region(self, entry: ops.Enter, exception: bool) -> None:
        self.emit(entry, ops.Probe(), ops.Bump(), ops.Exit(exception), ops.Probe())

    @rule(entries=st.lists(_entries, min_size=1, max_size=3), times=values.run_lengths)
    def nest_deeply(self, entries: list[ops.Enter], times: int) -> None:
        self.emit(*(entries * times)[:40])

    @rule(
        region=st.builds(ops.Prepare, values.devices, _low_precision, _mostly_true, st.booleans()),
        between=st.sampled_from([ops.Exit(), ops.Enter(dtype="float16", cache_enabled=False)]),
    )
    def prepare_then_enter(self, region: ops.Prepare, between: ops.Op) -> None:
        self.emit(region, between, ops.Enter(*astuple(region)))

    @rule(exception=one_in(4))
    def leave(self, exception: bool) -> None:
        self.emit(ops.Exit(exception))

    @rule(exception=one_in(4))
    def leave_all(self, exception: bool) -> None:
        self.emit(*[ops.Exit(exception)] * self.world.depth)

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

    @rule(
        operator=st.sampled_from(_COMMON_OPERATORS), first=_operand_dtypes, others=_operand_dtypes
    )
    def run_operator(self, operator: str, first: OperandDtype, others: OperandDtype) -> None:
        self.emit(ops.RunOperator(operator, in_dtypes(SAMPLES[operator], first, others)))

    @rule(call=st.builds(ops.CallInRegion, _low_precision, one_in(3), st.booleans(), _mostly_true))
    def call_in_a_region(self, call: ops.Op) -> None:
        self.emit(call)

    @rule()
    def switch_thread(self) -> None:
        self.emit(ops.SwitchThread())

    def teardown(self) -> None:
        self.leave_all(exception=False)
        super().teardown()


class _Habits(NamedTuple):
    """How a loop runs its model."""

    layers: tuple[str, ...] = ("p", "q")
    batches: int = 1
    backward_in_region: bool = False


_ODD_HABITS = [
    _Habits(layers=("p", "q", "p")),
    _Habits(batches=2),
    _Habits(backward_in_region=True),
    _Habits(("p", "q", "p"), batches=2, backward_in_region=True),
]


class ModelMachine(ProgramMachine):
    """Both together. The scales are those at which a float16 backward pass really overflows."""

    STEPS = 9

    @initialize(
        scale=values.model_scales,
        factors=st.sampled_from([(2.0, 0.5), (1.1, 0.3), (16.0, 0.125)]),
        interval=st.integers(1, 4),
        second=st.sampled_from("ab"),
        kind=_optimizers,
        is_unread=one_in(3),
    )
    def set_up(
        self,
        scale: float,
        factors: tuple[float, float],
        interval: int,
        second: str,
        kind: ops.NewOptimizer,
        is_unread: bool,
    ) -> None:
        self.emit(ops.NewScaler(scale, *factors, interval), ops.AddParameters(["q"], second))
        self.emit(kind, *[ops.StopReading()] * is_unread)

    @rule(
        dtype=st.sampled_from(["float16", "float16", "bfloat16"]),
        cache=values.cache_flags,
        value=st.sampled_from([0.7, 0.3, 1.1, 0.01, -0.6, 3.0, 300.0, 1e5]),
        habits=st.sampled_from([*[_Habits()] * 6, *_ODD_HABITS]),
        ending=endings,
    )
    def train(
        self, dtype: ops.Dtype, cache: bool | None, value: float, habits: _Habits, ending: Ending
    ) -> None:
        self.emit(ops.ZeroGrad())
        for _ in range(habits.batches):
            self.emit(ops.Enter("cpu", dtype, True, cache), ops.Forward(value, habits.layers))
            if habits.backward_in_region:
                self.emit(ops.BackwardLoss(), ops.Exit())
            else:
                self.emit(ops.Exit(), ops.BackwardLoss())
        self.finish_iteration(ending)

    @rule(length=st.integers(1, 6), ending=endings)
    def train_on(self, length: int, ending: Ending) -> None:
        for _ in range(length):
            self.train("float16", None, 0.7, _Habits(), ending)

    @rule(entry=st.just(ops.Exit()) | _entries)
    def enter_or_leave_around_the_loop(self, entry: ops.Op) -> None:
        self.emit(entry)

    @rule(call=st.sampled_from([ops.Step(), ops.Unscale(), ops.Update(), ops.SwitchThread()]))
    def stray_call(self, call: ops.Op) -> None:
        self.emit(call)

    @rule()
    def fresh_weights(self) -> None:
        self.emit(ops.ReplaceParameter("p"), ops.ReplaceParameter("q"))
