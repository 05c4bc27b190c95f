"""Whole training steps, on one thread."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from parity_tests.bench.results import Ratio, Samples
from parity_tests.processes.job import Job
from parity_tests.train.sides import ORACLE, Plan, ask_to_start, start_process
from python_ref.workloads.settings import WORKLOADS, Settings

_ROUNDS, _ROUND_SECONDS, _MOST_SECONDS = 11, 0.04, 25
_JIT_STEPS = 2500  # small steps, for the JVM's compiler


def against_python(device: str) -> Iterator[Ratio]:
    with ExitStack() as stack:
        java, python = (
            start_process(kind, stack, "cpu", is_timed=True) for kind in ("java", ORACLE)
        )

        def both(settings: Settings) -> list[Samples]:
            _start(java, "java", Plan(settings))
            _start(python, ORACLE, Plan(settings))
            if not settings.is_full:
                java.call("advance", _JIT_STEPS)
            return in_turn(java, python)

        for size, precision, target in (("small", "fp16", 0.6), ("full", "fp32", 1.0)):
            for workload in WORKLOADS:
                ours, theirs = both(Settings(workload, precision, device, size=size))
                yield Ratio(
                    f"step, {workload}, {size}, {precision}", ours, "Python", theirs, target
                )
        full_mlp, what = (
            Settings("mlp", "fp32", device, size="full"),
            "step, mlp, full, fp32, fused",
        )
        ours, theirs = both(replace(full_mlp, fused=True))
        yield Ratio(what, ours, "Python, fused", theirs, 1.0)
        _start(python, ORACLE, Plan(full_mlp))
        ours, theirs = in_turn(java, python)
        yield Ratio(what, ours, "Python", theirs, 0.5)


def of_precisions_and_natives(device: str) -> Iterator[Ratio]:
    for workload in WORKLOADS:
        plan = Plan(Settings(workload, "fp32", device, size="full"))
        time, memory = _alone(plan)
        for precision in ("bf16", "fp16"):
            what = f"{workload}, full, {precision}"
            low_time, low_memory = _alone(Plan(replace(plan.settings, precision=precision)))
            yield Ratio(f"step, {what}", low_time, "fp32", time, paired=False)
            if memory.median:
                yield Ratio(f"peak memory, {what}", low_memory, "fp32", memory)
        on_maven, _ = _alone(replace(plan, on_wheel=False))
        yield Ratio(
            f"step, {workload}, full, fp32, Maven's natives",
            on_maven,
            "the wheel's",
            time,
            paired=False,
        )


def _alone(plan: Plan) -> tuple[Samples, Samples]:
    """In a JVM of its own, since a peak cannot be taken back."""
    with ExitStack() as stack:
        java = start_process("java", stack, plan.natives)
        _start(java, "java", plan)
        return in_turn(java)[0], Samples([java.call("peak_memory") / 2**20], "MiB")


def _start(job: Job, kind: str, plan: Plan) -> None:
    ask_to_start(job, kind, plan)
    job.receive()


def in_turn(*jobs: Job) -> list[Samples]:
    """Seconds for a step. Very slow steps get fewer rounds."""
    for job in jobs:
        job.call("advance", 1)  # makes the optimizer's state
    steps = 1
    while max(job.call("advance", steps) for job in jobs) < _ROUND_SECONDS:
        steps *= 2
    samples = [Samples([]) for _ in jobs]
    for _ in range(_ROUNDS):
        for sample, job in zip(samples, jobs, strict=True):
            sample.values.append(job.call("advance", steps) / steps)
        if steps * sum(sum(sample.values) for sample in samples) > _MOST_SECONDS:
            break
    return samples
