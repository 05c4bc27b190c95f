"""What only our own ports have: the guard, skip reports, and optimizers that equal Python's.

torch is the oracle for the optimizers. In the guard, in the reports, and in what a bound does once
the scale is set outside it, Java is held to the reference.
"""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import python_ref
from parity_tests.processes import launches
from parity_tests.processes.job import start_job
from parity_tests.processes.natives import wheel_libtorch
from tests.java.probes import in_python
from tests.support import ROOT

INF, NAN = math.inf, math.nan


@pytest.fixture(scope="module")
def java():
    arguments = ("tests.java.probes.in_java", str(wheel_libtorch()), *launches.jvm_options())
    command = launches.module("processes", *arguments, "-XX:TieredStopAtLevel=1")
    with start_job("The Java probe", command, {"PYTHONPATH": str(ROOT)}) as job:
        yield job


def guarded(java, guards, iterations):
    trace = java.call("guarded", guards, iterations)
    assert repr(trace) == repr(in_python.guarded(guards, iterations))
    return trace


def iteration(first, second=0.25, manual=()):
    return {"gradients": [first, second], "manual": manual}


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.fixed_dictionaries(
        {
            "init_scale": st.sampled_from([4.0, 5.3, 8.0]),
            "growth_factor": st.sampled_from([2.0, 1.3, 1e38]),
            "backoff_factor": st.sampled_from([0.5, 0.3, -0.5, 0.001]),
            "growth_interval": st.integers(1, 3),
        },
        optional={
            "guarded": st.booleans(),
            "min_scale": st.sampled_from([4.0, 1.1, 0.0]),
            "max_scale": st.sampled_from([8.0, 20.1, 1e39]),
            "hysteresis": st.integers(1, 3),
            "max_consecutive_skips": st.integers(1, 4),
        },
    ),
    st.lists(
        st.builds(
            iteration,
            st.sampled_from([0.25, 0.25, INF, NAN]),
            st.sampled_from([0.25, 0.25, 0.25, -INF]),
            st.sampled_from([*[()] * 12, (0.25,), (1000.0,), (2.0**-24,), (NAN,)]),
        ),
        min_size=8,
        max_size=25,
    ),
)
@pytest.mark.long
def test_java_guards_and_reports_as_the_reference_does(java, guards, iterations):
    assert len(guarded(java, guards, iterations)) == len(iterations)


def test_the_report_says_who_skipped_how_often_and_why(java):
    iterations = [iteration(0.25, INF), iteration(NAN), iteration(0.25)]
    trace = guarded(java, {"max_consecutive_skips": 2}, iterations)
    assert [step[2:7] for step in trace] == [
        [1, 1, False, [False, True], ["b"]],
        [2, 2, True, [True, False], ["a"]],
        [2, 0, False, [False, False], []],
    ]


BAD, GOOD = iteration(NAN, NAN), iteration(0.25)


def test_144_nan_losses_destroy_the_weights_only_without_the_guard(java):
    for guards, weight in [({"guarded": False}, -INF), ({}, 0.75)]:
        assert guarded(java, guards, [BAD] * 144 + [GOOD])[-1][-1] == [weight, weight]


@pytest.mark.parametrize(
    ("guards", "iterations", "call"),
    [
        ({}, [BAD] * 150, 40),
        ({}, [BAD, GOOD] * 50, 79),
        ({"min_scale": 1.0}, [BAD] * 60, 50),
        ({"init_scale": 2.0**-24}, [GOOD], 1),
        ({"init_scale": 0.5}, [GOOD, iteration(3e38, 3e38)], None),
    ],
    ids=["all bad", "every other", "at a floor", "too small", "healthy"],
)
def test_both_languages_stop_at_the_same_call_with_whole_weights(java, guards, iterations, call):
    trace = guarded(java, guards, iterations)
    assert next((number for number, step in enumerate(trace, 1) if step[4]), None) == call
    assert all(math.isfinite(weight) for step in trace for weight in step[-1])


ADAMS = [
    {"lr": 1e-3},
    {"lr": 0.1, "betas": [0.3, 0.9], "eps": 1e-3, "weight_decay": 0.1},
    {"lr": 0.01, "amsgrad": True},
]
GROUPS = {
    "Adam": ADAMS,
    "AdamW": ADAMS,
    "SGD": [
        {"lr": 0.1, "weight_decay": 0.1},
        {"lr": 0.03, "momentum": 0.9, "dampening": 0.3},
        {"lr": 0.01, "momentum": 0.8, "nesterov": True},
    ],
    "RMSprop": [
        {"lr": 0.01},
        {"lr": 0.03, "alpha": 0.9, "centered": True, "eps": 1e-3},
        {"lr": 0.01, "momentum": 0.7, "weight_decay": 0.1},
    ],
}
CLEAN = [1.0, 0.1, 5.0, 1e-3]
# An overflow first, and later; a gradient that is missing, so that step counts part; none at all.
FACTORS = [
    [INF, *CLEAN[1:]],
    *[CLEAN] * 3,
    [None, *CLEAN[1:]],
    [*CLEAN[:3], NAN],
    *[CLEAN] * 8,
    [None] * 4,
]


def run_of(dtype="float32", fused=False, clip=None):
    return {
        "sizes": [37, 1, 16, 5],
        "factors": FACTORS,
        "dtype": dtype,
        "fused": fused,
        "clip": clip,
        "threads": 1,
    }


@pytest.mark.parametrize(
    ("kind", "run"),
    [
        *((kind, run_of(dtype)) for kind in GROUPS for dtype in ("float32", "float64", "bfloat16")),
        *((kind, run_of(fused=True)) for kind in ("Adam", "AdamW")),
        ("Adam", run_of("float16", fused=True)),
        ("AdamW", run_of(fused=True, clip=1.0)),
        ("SGD", run_of(clip=0.7)),
        ("SGD", run_of("float64", clip=0.7)),
    ],
    ids=lambda value: (
        value if isinstance(value, str) else "{dtype}-fused={fused}-clip={clip}".format(**value)
    ),
)
def test_optimizers_equal_pythons(java, kind, run):
    expected = in_python.optimize(kind, GROUPS[kind], run, torch.amp)
    assert repr(in_python.optimize(kind, GROUPS[kind], run, python_ref)) == repr(expected)
    assert repr(java.call("optimize", kind, GROUPS[kind], run)) == repr(expected)
    assert expected[-1][2] == (["update"] if run["fused"] else ["step", "update"])


@pytest.mark.long
@pytest.mark.parametrize("threads", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("kind", ["Adam", "AdamW", "RMSprop"])
def test_large_parameters_that_are_stepped_in_blocks_equal_pythons(java, kind, dtype, threads):
    """Each group has shares with an odd tail, and the last size cannot be shared evenly."""
    sizes = [threads * share for share in (131_072 + 31, 196_608 + 77, 262_143)] + [600_001]
    factors = [[0.0, 1e-20, 0.0, 1e-18], [1e-19] * 4, CLEAN, CLEAN]  # subnormal squares first
    run = run_of(dtype, clip=1000.0) | {"sizes": sizes, "factors": factors, "threads": threads}
    try:
        expected = in_python.optimize(kind, GROUPS[kind], run, torch.amp)
    finally:
        torch.set_num_threads(1)
    assert repr(java.call("optimize", kind, GROUPS[kind], run)) == repr(expected)


def test_fused_and_unfused_adam_can_be_told_apart(java):
    fused, unfused = (java.call("optimize", "Adam", ADAMS, run_of(fused=f)) for f in (True, False))
    assert fused[-2][3] != unfused[-2][3]


def test_the_reference_drives_fused_sgd_as_torch_does():
    optimize = partial(in_python.optimize, "SGD", [{"lr": 0.1}], run_of(fused=True))
    assert repr(optimize(python_ref)) == repr(optimize(torch.amp))
