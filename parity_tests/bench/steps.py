"""Times whole training steps, on one thread."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial

from parity_tests.bench.report import Ratio, Samples, in_turn
from parity_tests.export.command import start_source
from parity_tests.processes.job import Job
from parity_tests.train.sides import Sides
from parity_tests.train.user_model import UserModel
from python_ref.workloads.settings import WORKLOADS, Settings

_PAIR = {"java": ["java"], "torch": ["torch"]}
_SAMPLE = "parity_tests.export.sample:build"
_TURN_SECONDS, _RECORDED_STEPS = 0.04, 20
_JIT_STEPS, _JIT_SECONDS = 2500, 3  # the JVM's compiler needs them, for a small step or a model


def of_workloads(device: str) -> Iterator[Ratio]:
    with ExitStack() as stack:
        (java,), (python,) = Sides(stack, _PAIR, is_timed=True).jobs.values()

        def ratio(settings: Settings, in_python: Settings, against: str = "Python") -> Ratio:
            java.call("start", asdict(settings), None)
            python.call("start", asdict(in_python), None)
            if not settings.is_full:
                java.call("advance", _JIT_STEPS, False)
            ours, theirs = _step_times(java, python)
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


def of_models(targets: Sequence[str]) -> Iterator[Ratio]:
    """Times exported models against eager Python, and what it costs to record a step."""
    with ExitStack() as stack:
        sides, source = Sides(stack, _PAIR, is_timed=True), start_source(stack)
        (java,), (python,) = sides.jobs.values()
        for target in (_SAMPLE, *targets):
            model = UserModel(Settings(target, "fp32", steps=1, clip=1.0), source, stack)
            sides.call("start", asdict(model.settings), str(model.folder))
            model.feed(sides)
            seconds = 0.0
            while seconds < _JIT_SECONDS:
                seconds += java.call("advance", 1, False)
            ours, theirs = _step_times(java, python)
            yield Ratio(f"step, {target}, fp32", ours, "Python", theirs)
            for name, job in (("Java", java), ("Python", python)) if target == _SAMPLE else ():
                job.call("advance", 10 * _RECORDED_STEPS, True)
                advance = partial(job.call, "advance", _RECORDED_STEPS)
                recorded, plain = in_turn(partial(advance, True), partial(advance, False))
                yield Ratio(f"recorded step, {name}", recorded, "not recorded", plain)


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
        return _step_times(java)[0], Samples([java.call("peak_memory") / 2**20], "MiB")


def _step_times(*jobs: Job) -> list[Samples]:
    for job in jobs:
        job.call("advance", 1, False)  # makes the optimizer's state
    steps = 1
    while steps * max(job.call("advance", steps, False) for job in jobs) < _TURN_SECONDS:
        steps *= 2
    return in_turn(*(partial(job.call, "advance", steps, False) for job in jobs))
