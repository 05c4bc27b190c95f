"""The parts of the protocol that a port may offer, and the parts that each op needs."""

from enum import StrEnum
from typing import assert_never

from parity_tests.protocol import ops


class Feature(StrEnum):
    SCALER = "scaler"
    UNSCALE = "unscale"
    MANUAL_UPDATE = "manual-update"
    SETTERS = "setters"
    STATE = "state"
    DISABLED = "disabled"
    SCALE_OUTPUT = "scale-output"
    PARAMETERS = "parameters"
    OPTIMIZERS = "optimizers"
    SET_GRADIENT = "set-gradient"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT64 = "float64"
    STRIDED = "strided"
    SPARSE = "sparse"
    AUTOCAST = "autocast"
    CUDA_REGIONS = "cuda-regions"
    PROBES = "probes"
    THREADS = "threads"
    MODEL = "model"


AUTOCAST_FEATURES = frozenset(
    {Feature.AUTOCAST, Feature.CUDA_REGIONS, Feature.PROBES, Feature.THREADS}
)
SCALER_FEATURES = frozenset(Feature) - AUTOCAST_FEATURES - {Feature.MODEL}


def needs_of(program: ops.Program) -> set[Feature]:
    return set().union(*map(needs, program))


def needs(op: ops.Op) -> set[Feature]:
    match op:
        case ops.NewScaler():
            return {Feature.SCALER} if op.enabled else {Feature.SCALER, Feature.DISABLED}
        case ops.Backward() | ops.ZeroGrad() | ops.CollectGarbage():
            return {Feature.SCALER}
        case ops.Step() | ops.Update():
            return {Feature.SCALER}
        case ops.Unscale():
            return {Feature.UNSCALE}
        case ops.UpdateTo():
            return {Feature.MANUAL_UPDATE}
        case ops.SetGrowthFactor() | ops.SetBackoffFactor():
            return {Feature.SETTERS}
        case ops.SetGrowthInterval() | ops.GetSettings():
            return {Feature.SETTERS}
        case ops.Load() | ops.Save() | ops.Restore():
            return {Feature.STATE}
        case ops.Scale():
            return {Feature.SCALE_OUTPUT} | _named(op.dtype)
        case ops.AddParameters():
            more = set() if op.optimizer == ops.OPTIMIZER else {Feature.OPTIMIZERS}
            return {Feature.PARAMETERS} | more | _named(op.dtype)
        case ops.ReplaceParameter():
            return {Feature.PARAMETERS}
        case ops.ReplaceOptimizer():
            return {Feature.OPTIMIZERS}
        case ops.SetGradient():
            layout = "strided" if op.layout == "transposed" else op.layout
            return {Feature.SET_GRADIENT} | _named(layout)
        case ops.ClearGradient():
            return {Feature.SET_GRADIENT}
        case ops.Enter() | ops.Prepare():
            return {Feature.AUTOCAST} | ({Feature.CUDA_REGIONS} if op.device == "cuda" else set())
        case ops.Exit() | ops.SetFlags():
            return {Feature.AUTOCAST}
        case ops.Probe() | ops.Bump() | ops.ClearCache():
            return {Feature.AUTOCAST, Feature.PROBES}
        case ops.SwitchThread():
            return {Feature.AUTOCAST, Feature.THREADS}
        case ops.Forward() | ops.BackwardLoss():
            return {Feature.SCALER, Feature.AUTOCAST, Feature.MODEL}
        case _:
            assert_never(op)


def _named(kind: str) -> set[Feature]:
    """The feature of that name. The plain kinds, such as float32 and dense, have none."""
    return {Feature(kind)} if kind in SCALER_FEATURES else set()
