"""The calls that a subject is asked to make, as data, and the features that each needs."""

import re
from typing import Literal, assert_never

import msgspec

from parity_tests.protocol.features import Feature
from parity_tests.protocol.operands import Argument

Dtype = Literal["float16", "bfloat16", "float32", "float64", "int64", "int8", "float8_e4m3fn"]
ParameterDtype = Literal["float16", "bfloat16", "float32", "float64"]
Layout = Literal["dense", "strided", "transposed", "sparse"]
Device = Literal["cpu", "cuda"]
Operator = Literal[
    "matmul", "no_grad", "inference", "frozen", "non_leaf", "half_input", "double", "in_place",
    "softmax", "prod", "cat_half",
]  # fmt: skip

# After a reset there is one float32 parameter, [1.0], in one optimizer.
PARAMETER = "p"
OPTIMIZER = "a"


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()


class Call(msgspec.Struct, frozen=True, tag_field="op", tag=_snake_case):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class Hello(Call, frozen=True):
    """Asks who the subject is. Sent once, first."""

    protocol: int


class Reset(Call, frozen=True):
    """Forgets everything. Sent before each program."""


class Advance(Call, frozen=True):
    """A whole iteration, for a port that is only a schedule."""

    found_inf: bool


# The scaler


class NewScaler(Call, frozen=True):
    """Replaces the scaler. If it is rejected, the old one stays."""

    init_scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True


class Backward(Call, frozen=True):
    """A scaled backward pass of a loss that has these true gradients."""

    gradients: dict[str, list[float]]


class BackwardSum(Call, frozen=True):
    """`(scale(a) + scale(b) / 2).backward()`, for two losses with these true gradients of `p`."""

    first: float
    second: float


class ZeroGrad(Call, frozen=True):
    """Takes away every gradient."""


class Step(Call, frozen=True):
    """The scaler's step."""

    optimizer: str = OPTIMIZER


class Update(Call, frozen=True):
    """The scaler's update."""


class Unscale(Call, frozen=True):
    """The scaler's unscale."""

    optimizer: str = OPTIMIZER


class UpdateTo(Call, frozen=True):
    """The scaler's update, with a new scale."""

    scale: float


class Scale(Call, frozen=True):
    """Scales a tensor, which is the output. It has one dimension, or none if it is `scalar`."""

    values: list[float]
    dtype: Dtype = "float32"
    scalar: bool = False


class SetGrowthFactor(Call, frozen=True):
    value: float


class SetBackoffFactor(Call, frozen=True):
    value: float


class SetGrowthInterval(Call, frozen=True):
    value: int


class GetSettings(Call, frozen=True):
    """Outputs what the three getters return: growth factor, backoff factor, growth interval."""


class Load(Call, frozen=True):
    """Loads this state, with one unknown key beside it if the port's types allow that."""

    scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    growth_tracker: int = 0
    extra_key: bool = False


class Save(Call, frozen=True):
    """Keeps the scaler's state for `restore`."""


class Restore(Call, frozen=True):
    """Loads what `save` kept."""


class SwitchScaler(Call, frozen=True):
    """Moves to the other of two scalers, which takes the following calls. Both stay alive."""


class StopReading(Call, frozen=True):
    """From here on, the scaler is not asked for its scale or its state, as in real training."""


class Read(Call, frozen=True):
    """Asks the scaler for its scale and its state, and does so again after every later call."""


# Parameters and optimizers


class AddParameters(Call, frozen=True):
    """Appends parameters to a group. What does not exist yet is made: parameters as all ones."""

    names: list[str]
    optimizer: str = OPTIMIZER
    group: int = 0
    dtype: ParameterDtype = "float32"
    shape: tuple[int, ...] = (1,)
    frozen: bool = False


class SetGradient(Call, frozen=True):
    """Replaces a gradient with these values, unscaled. `indices` places a sparse one's rows."""

    values: list[float]
    parameter: str = PARAMETER
    layout: Layout = "dense"
    indices: tuple[int, ...] = ()


class ClearGradient(Call, frozen=True):
    """Takes away one gradient."""

    parameter: str = PARAMETER


class ReplaceParameter(Call, frozen=True):
    """Puts a new tensor of ones, with no gradient, wherever the parameter was."""

    parameter: str = PARAMETER


class ReplaceOptimizer(Call, frozen=True):
    """Drops the optimizer, and makes another over the same groups."""

    optimizer: str = OPTIMIZER


class NewOptimizer(Call, frozen=True):
    """As `replace_optimizer`, but of this kind. A momentum is always a half, which is exact."""

    optimizer: str = OPTIMIZER
    momentum: bool = False
    fused: bool = False
    rate: Literal[0, 1] = 1


class ShareBuffer(Call, frozen=True):
    """Copies the dense float32 gradients into one buffer, and makes each a view of it."""


class CollectGarbage(Call, frozen=True):
    """Runs the garbage collector, if the language has one."""


# Autocast


class Enter(Call, frozen=True):
    """Enters a region. A null dtype or cache flag is inherited."""

    device: Device = "cpu"
    dtype: Dtype | None = None
    enabled: bool = True
    cache_enabled: bool | None = None


class Prepare(Call, frozen=True):
    """Builds a region for the next `enter` with the same arguments, if the port can do that."""

    device: Device
    dtype: Dtype
    enabled: bool
    cache_enabled: bool


class Exit(Call, frozen=True):
    """Leaves this thread's innermost region. Swallowing the exception counts as a rejection."""

    exception: bool = False


class SetFlags(Call, frozen=True):
    """Calls libtorch's raw setters, behind the port's back."""

    device: Device
    dtype: Literal["float16", "bfloat16"]
    enabled: bool
    cache_enabled: bool


class Probe(Call, frozen=True):
    """Outputs the result of one operator on the first parameter."""

    operator: Operator = "matmul"


class Bump(Call, frozen=True):
    """Adds 1 to the first parameter in place, which a cached cast does not notice."""


class ClearCache(Call, frozen=True):
    """Clears libtorch's weight cache, behind the port's back."""


class SwitchThread(Call, frozen=True):
    """Moves to the other of two threads, which makes the following calls."""


class CallInRegion(Call, frozen=True):
    """Calls a function that a CPU region wraps, as a decorator if the port's regions are such."""

    dtype: Literal["float16", "bfloat16"] = "float16"
    exception: bool = False
    with_gradients: bool = True
    enabled: bool = True


class RunOperator(Call, frozen=True):
    """Calls one of libtorch's operators on new tensors, and gives the dtypes of its results."""

    operator: str
    arguments: tuple[Argument, ...]
    device: Device = "cpu"


# Both together


class Forward(Call, frozen=True):
    """Runs a model whose layers are these parameters. Outputs its loss, and keeps it."""

    input: float
    layers: tuple[str, ...] = (PARAMETER,)


class BackwardLoss(Call, frozen=True):
    """A scaled backward pass of the loss that `forward` kept."""


class Repeat(Call, frozen=True):
    """Makes these calls so many times, with no answers between. It goes on past a rejection."""

    times: int
    calls: "tuple[Op, ...]"


class LookAround(Call, frozen=True):
    """Outputs a random number, and some settings of libtorch that no port should touch."""


class CountMemory(Call, frozen=True):
    """Counts what is alive. The counts are not compared with the oracle's, but must not grow."""


ScalerOp = (
    Backward | BackwardSum | BackwardLoss | Step | Update | Unscale | UpdateTo | Scale
    | SetGrowthFactor | SetBackoffFactor | SetGrowthInterval | GetSettings | Load | Save | Restore
)  # fmt: skip
TensorOp = (
    AddParameters | SetGradient | ClearGradient | ZeroGrad | ReplaceParameter | ReplaceOptimizer
    | NewOptimizer | ShareBuffer | Bump
)  # fmt: skip
RegionOp = Enter | Prepare | Exit | SetFlags | ClearCache
WatchOp = SwitchScaler | StopReading | Read
Op = (
    NewScaler | ScalerOp | WatchOp | TensorOp | RegionOp | Probe | RunOperator | Forward
    | CallInRegion | SwitchThread | CollectGarbage | Repeat | LookAround | CountMemory
)  # fmt: skip
Request = Hello | Reset | Advance | Op
Program = list[Op]


def needs_of(program: Program) -> set[Feature]:
    return set().union(*map(needs, program))


def needs(op: Op) -> set[Feature]:
    match op:
        case NewScaler():
            return {Feature.SCALER} if op.enabled else {Feature.SCALER, Feature.DISABLED}
        case Backward() | ZeroGrad() | Step() | Update() | CollectGarbage():
            return {Feature.SCALER}
        case Enter() | Prepare():
            return {Feature.AUTOCAST} | _needed_for(op.device)
        case Exit() | SetFlags():
            return {Feature.AUTOCAST}
        case Unscale():
            return {Feature.UNSCALE}
        case UpdateTo():
            return {Feature.MANUAL_UPDATE}
        case SetGrowthFactor() | SetBackoffFactor() | SetGrowthInterval() | GetSettings():
            return {Feature.SETTERS}
        case Load() | Save() | Restore():
            return {Feature.STATE}
        case Scale():
            return {Feature.SCALE_OUTPUT} | _needed_for(op.dtype)
        case AddParameters():
            more = set() if op.optimizer == OPTIMIZER else {Feature.OPTIMIZERS}
            return {Feature.PARAMETERS} | more | _needed_for(op.dtype)
        case ReplaceParameter():
            return {Feature.PARAMETERS}
        case ReplaceOptimizer():
            return {Feature.OPTIMIZERS}
        case SetGradient() if op.layout == "sparse" and len(op.values) > len(op.indices):
            return {Feature.SET_GRADIENT, Feature.SPARSE, Feature.SPARSE_ROWS}
        case SetGradient():
            return {Feature.SET_GRADIENT} | _needed_for(op.layout)
        case ClearGradient():
            return {Feature.SET_GRADIENT}
        case Probe() | Bump() | ClearCache():
            return {Feature.AUTOCAST, Feature.PROBES}
        case SwitchThread():
            return {Feature.AUTOCAST, Feature.THREADS}
        case Forward() | BackwardLoss():
            return {Feature.SCALER, Feature.AUTOCAST, Feature.MODEL}
        case NewOptimizer():
            return {Feature.STEPS, Feature.FUSED} if op.fused else {Feature.STEPS}
        case BackwardSum():
            return {Feature.SUMS}
        case SwitchScaler():
            return {Feature.SCALERS}
        case ShareBuffer():
            return {Feature.ALIASES}
        case StopReading() | Read():
            return {Feature.UNREAD}
        case RunOperator():
            return {Feature.OPERATORS}
        case CallInRegion():
            return {Feature.WRAPPED_CALLS}
        case Repeat():
            return {Feature.REPEAT} | needs_of(list(op.calls))
        case LookAround():
            return {Feature.SURROUNDINGS}
        case CountMemory():
            return {Feature.MEMORY}
        case _:
            assert_never(op)


_KINDS = {
    "float16": Feature.FLOAT16,
    "bfloat16": Feature.BFLOAT16,
    "float64": Feature.FLOAT64,
    "strided": Feature.STRIDED,
    "transposed": Feature.STRIDED,
    "sparse": Feature.SPARSE,
    "cuda": Feature.CUDA_REGIONS,
}


def _needed_for(kind: str) -> set[Feature]:
    """The plain kinds, such as float32 and dense, need nothing."""
    return {_KINDS[kind]} if kind in _KINDS else set()
