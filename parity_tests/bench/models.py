"""Times exported models against Python, in fp32 and with clipping."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

import psutil

from parity_tests.bench.report import Ratio, Samples, in_turn
from parity_tests.bench.steps import PAIR, peak_memory, step_times, steps_of_a_turn
from parity_tests.errors import CouldNotRun
from parity_tests.export.command import PATIENCE, start_source
from parity_tests.output.text import count
from parity_tests.processes.job import Job
from parity_tests.train.sides import Sides
from parity_tests.train.user_model import UserModel
from python_ref.workloads.settings import Settings

_SAMPLE, _MINILM = "parity_tests.export.sample:build", "parity_tests.bench.minilm"
_JIT_SECONDS, _RECORDED_STEPS = 3, 20


def of_minilm() -> Iterator[Ratio]:
    yield from _in_full(f"{_MINILM}:realistic", "MiniLM at 8 x 32")
    yield from _against_python(f"{_MINILM}:small", "MiniLM at 2 x 8", threads=1)


def of_models(targets: Sequence[str]) -> Iterator[Ratio]:
    """Times a user's models, after a tiny one and what it costs to record a step of that."""
    with ExitStack() as stack:
        sides, _ = _start(stack, _SAMPLE, 1, PAIR)
        (java,), (python,) = sides.jobs.values()
        ours, theirs = step_times(java, python)
        yield Ratio("step, a tiny language model", ours, "Python", theirs)
        for name, job in (("Java", java), ("Python", python)):
            job.call("advance", 10 * _RECORDED_STEPS, True)
            advance = partial(job.call, "advance", _RECORDED_STEPS)
            recorded, plain = in_turn(partial(advance, True), partial(advance, False))
            yield Ratio(f"recorded step, {name}", recorded, "not recorded", plain)
    for target in targets:
        yield from _in_full(target, target)


def _in_full(target: str, title: str) -> Iterator[Ratio]:
    usable = len(os.sched_getaffinity(0)) if psutil.LINUX else psutil.cpu_count() or 1
    cores = min(usable, psutil.cpu_count(logical=False) or usable)
    for threads in sorted({1, cores}):
        yield from _against_python(target, title, threads, is_also_compiled=True)


def _against_python(
    target: str, title: str, threads: int, is_also_compiled: bool = False
) -> Iterator[Ratio]:
    """Each call has new processes, since a peak of memory cannot be taken back."""
    title = f"{title}, {count(threads, 'thread')}"
    with ExitStack() as stack:
        kinds = PAIR | ({"compiled": ["torch"]} if is_also_compiled else {})
        sides, model = _start(stack, target, threads, kinds)
        if is_also_compiled and not _compiles(sides.jobs["compiled"][0]):
            del sides.jobs["compiled"]
        java, python, *_ = jobs = [job for (job,) in sides.jobs.values()]
        steps, pointers = steps_of_a_turn(*jobs), java.call("live_pointers")

        def turn(job: Job) -> float:
            if job is java:  # a model that sees one batch again and again soon has nothing to clip
                model.feed(sides)
            return float(job.call("advance", steps, False))

        ours, *theirs = in_turn(*(partial(turn, job) for job in jobs), turns=21, seconds=60)
        for against, other in zip(("Python", "torch.compile"), theirs, strict=False):
            yield Ratio(f"step, {title}", ours, against, other)
        yield Ratio(f"peak memory, {title}", peak_memory(java), "Python", peak_memory(python))
        before, after = (Samples([n], "pointers") for n in (pointers, java.call("live_pointers")))
        yield Ratio(f"live pointers, {title}", after, "before the turns", before)


def _start(
    stack: ExitStack, target: str, threads: int, kinds: dict[str, list[str]]
) -> tuple[Sides, UserModel]:
    sides = Sides(stack, kinds, is_timed=True)
    settings = Settings(target, "fp32", steps=1, clip=1.0, threads=threads)
    model = UserModel(settings, start_source(stack), stack)
    sides.call("start", asdict(model.settings), str(model.folder))
    model.feed(sides)
    seconds = 0.0
    while seconds < _JIT_SECONDS:
        seconds += sides.in_java[0].call("advance", 1, False)
    return sides, model


def _compiles(python: Job) -> bool:
    try:
        python.call("compile", patience=PATIENCE)
    except CouldNotRun as error:
        logging.warning(f"torch.compile is left out. It needs a C++ compiler, and said:\n{error}")
        return False
    return True
