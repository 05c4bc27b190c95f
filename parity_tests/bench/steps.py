"""Times the steps of our workloads, on one thread."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial

from parity_tests.bench.report import Ratio, Samples, in_turn
from parity_tests.processes.job import Job
from parity_tests.train.sides import Sides
from python_ref.workloads.settings import WORKLOADS, Settings

PAIR = {"java": ["java"], "torch": ["torch"]}
_TURN_SECONDS = 0.04
_JIT_STEPS = 2500  # the JVM's compiler needs them, for a small step


def of_workloads(device: str) -> Iterator[Ratio]:
    with ExitStack() as stack:
        (java,), (python,) = Sides(stack, PAIR, is_timed=True).jobs.values()

        def ratio(settings: Settings, in_python: Settings, against: str = "Python") -> Ratio:
            java.call("start", asdict(settings), None)
            python.call("start", asdict(in_python), None)
            if not settings.is_full:
                java.call("advance", _JIT_STEPS, False)
            ours, theirs = step_times(java, python)
            return Ratio(f"step, {_title(settings)}", ours, against, theirs)

        small = [Settings(workload, "fp16", device) for workload in WORKLOADS]
        for settings in (*small, *(_full(workload, device) for workload in WORKLOADS)):
            yield ratio(settings, settings)
        fused = replace(_full("mlp", device), fused=True)
        yield ratio(fused, fused, "Python, fused")
        yield ratio(fused, _full("mlp", device))


def of_precisions(device: str) -> Iterator[Ratio]:
    for workload in WORKLOADS:
        time, memory = _alone(fp32 := _full(workload, device))
        for low in (replace(fp32, precision="bf16"), replace(fp32, precision="fp16")):
            low_time, low_memory = _alone(low)
            yield Ratio(f"step, {_title(low)}", low_time, "fp32", time, paired=False)
            yield Ratio(f"peak memory, {_title(low)}", low_memory, "fp32", memory)
        what, (on_maven, _) = f"step, {_title(fp32)}, Maven's natives", _alone(fp32, on_wheel=False)
        yield Ratio(what, on_maven, "the wheel's", time, paired=False)


def _full(workload: str, device: str) -> Settings:
    return Settings(workload, "fp32", device, size="full")


def _title(settings: Settings) -> str:
    fused = ", fused" if settings.fused else ""
    return f"{settings.workload}, {settings.size}, {settings.precision}{fused}"


def _alone(settings: Settings, on_wheel: bool = True) -> tuple[Samples, Samples]:
    """Returns the times and the peak memory in a new JVM, since a peak cannot be taken back."""
    with ExitStack() as stack:
        (java,) = Sides(stack, {"java": ["java"]}, on_wheel, settings.device).in_java
        java.call("start", asdict(settings), None)
        return step_times(java)[0], peak_memory(java)


def peak_memory(job: Job) -> Samples:
    return Samples([job.call("peak_memory") / 2**20], "MiB")


def steps_of_a_turn(*jobs: Job) -> int:
    for job in jobs:
        job.call("advance", 1, False)  # makes the optimizer's state
    steps = 1
    while steps * max(job.call("advance", steps, False) for job in jobs) < _TURN_SECONDS:
        steps *= 2
    return steps


def step_times(*jobs: Job) -> list[Samples]:
    steps = steps_of_a_turn(*jobs)
    return in_turn(*(partial(job.call, "advance", steps, False) for job in jobs))
