"""The names that the manual gives to users are there, also those that no other test uses."""

import inspect
import os
import re
from pkgutil import resolve_name

import pytest

from parity_tests.processes import java_build
from tests.support import ROOT, run

PYTHON = {
    "parity_tests": "Case CouldNotRun Expect KnownFailures Port Report check check_loop iteration "
    "ops",
    "parity_tests:KnownFailures": "read write",
    "parity_tests:Port": "python java command",
    "parity_tests:Report": "require_parity exit_status verdict text as_json",
    "python_ref": "GradScaler Recorder TooManySkipsError autocast",
    "python_ref.checkpoint": "Checkpoint CheckpointError Progress load_weights save_weights",
    "python_ref.checkpoint:Progress": "step position labels",
}
PYTHON_ARGUMENTS = {
    "parity_tests:check": "port cases oracle known profile seed examples level keyword device "
    "timeout jobs",
    "parity_tests:Port.java": "class_name classpath",
    "python_ref:GradScaler": "guarded min_scale max_scale hysteresis max_consecutive_skips",
    "python_ref.checkpoint:Checkpoint": "model optimizers scaler schedulers all_ranks",
    "python_ref.checkpoint:Checkpoint.load": "file labels replay_schedulers any_ranks",
}
JAVA = {
    "amp.Autocast": "enable close",
    "amp.GradScaler": "builder scale unscale step update wasSkipped skips loadSkips "
    "overflowedParameters state load",
    "amp.GradScaler$Builder": "initScale backoffFactor growthInterval enabled guarded minScale "
    "maxScale hysteresis maxConsecutiveSkips build",
    "amp.GradScaler$Skips": "total consecutive",
    "amp.GradScaler$State": "scale backoffFactor growthInterval",
    "amp.JavaOptimizer": "parameters step",
    "amp.TooManySkipsException": "",
    "bridge.AmpPort": "autocast newScaler newSchedule lacks",
    "bridge.AmpPort$ScaleSchedule": "update",
    "bridge.AmpPort$Scaler": "scale step update unscale stepFused state load",
    "bridge.AmpPort$Settings": "initScale backoffFactor growthInterval enabled",
    "testkit.Testkit": "check",
    "training.Adam": "fused",
    "training.Adam$Options": "adam adamW withWeightDecay",
    "training.Checkpoint": "requireWritable save load loadOnAnyRanks saveWeights loadWeights",
    "training.Checkpoint$Progress": "step position",
    "training.DataParallel": "join rank size synchronize averageGradients close",
    "training.Dense": "parameters buffers forward",
    "training.Devices": "choose",
    "training.EncoderLayer": "forward parameters buffers",
    "training.ExportedModel": "load acceptOtherLibtorch precision forward outputs parameters "
    "buffers savePretrained close",
    "training.Gradients": "clipNorm",
    "training.Libtorch": "use",
    "training.NamedTensors": "parametersOf",
    "training.Prefetcher": "next close",
    "training.Recorder": "every detail inputs note record close",
    "training.RmsProp": "",
    "training.RmsProp$Options": "defaults withWeightDecay momentum",
    "training.Safetensors": "read write",
    "training.Sgd": "",
    "training.Sgd$Options": "defaults withWeightDecay momentum",
    "training.ShuffledBatches": "from next close",
}


@pytest.mark.parametrize("owner", PYTHON)
def test_pythons_names_exist(owner):
    found = resolve_name(owner)
    fields = getattr(found, "__dataclass_fields__", {})
    assert [n for n in PYTHON[owner].split() if not hasattr(found, n) and n not in fields] == []


@pytest.mark.parametrize("function", PYTHON_ARGUMENTS)
def test_pythons_arguments_exist(function):
    parameters = inspect.signature(resolve_name(function)).parameters
    assert set(PYTHON_ARGUMENTS[function].split()) <= parameters.keys()


def test_javas_names_exist():
    javap = ["javap", "-J-XX:TieredStopAtLevel=1", "-public"]
    classpath = os.pathsep.join(java_build.classpath())
    result = run([*javap, "-cp", classpath, *(f"ampparity.{name}" for name in JAVA)], ROOT)
    assert (result.returncode, result.stderr) == (0, "")
    listings = result.stdout.split("Compiled from")[1:]
    for (name, members), listing in zip(JAVA.items(), listings, strict=True):
        assert "\npublic " in listing, name
        assert set(members.split()) <= set(re.findall(r"(\w+)[(;]", listing)), name
