"""The scaler, autocast and the prefetcher by themselves: JMH against torch."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack

from parity_tests.bench.results import Ratio, Samples
from parity_tests.processes import java_build, launches
from parity_tests.processes.job import Job, start_job
from parity_tests.processes.natives import wheel_libtorch

_TURNS, _MILLISECONDS = 11, 30
_THREADED_MILLISECONDS = 200  # the scheduler takes a while to give a new thread its own core
_UNSCALE = "Micro.unscaleAndUpdate"
_IN_JAVA = (_UNSCALE, "Micro.multiply", "Micro.eachTensor")
# tensors, values in each, and the target against torch
_SIZES = [
    (10, 64, 0.5),
    (100, 64, 0.5),
    (1000, 64, 0.5),
    (10_000, 64, None),
    (200, 100_000, 1.0),
    (1, 20_000_000, 1.0),
]
_Entry = tuple[Job, str, Mapping[str, object]]


def measure(device: str) -> Iterator[Ratio]:
    options = launches.jvm_options(java_build.benchmarks_classpath(), as_users_have_it=True)
    options.append("-Djmh.ignoreLock=true")
    with ExitStack() as stack:
        python = stack.enter_context(start_job("torch", launches.child("bench.probes.python")))
        java = stack.enter_context(
            start_job("Java", launches.child("bench.probes.java", str(wheel_libtorch()), *options))
        )
        for _ in range(3):  # until the JVM's compiler is done
            _in_turn((java, _UNSCALE, {"device": device}))
        for tensors, size, target in _SIZES:
            given, what = (
                {"tensors": tensors, "size": size, "device": device},
                f"unscale + update, {tensors:,} x {size:,}",
            )
            torch, ours, floor, each = _in_turn(
                (python, _UNSCALE, given), *((java, name, given) for name in _IN_JAVA)
            )
            yield Ratio(what, ours, "torch", torch, target)
            yield Ratio(what, ours, "the blog port's way", each, target and 0.1)
            if target == 1:
                yield Ratio(what, ours, "mul_", floor, 1.1 if tensors == 1 else None)
        smallest = {"tensors": 10, "size": 64, "device": device}  # where a fixed cost shows most
        for job, language in ((java, "Java"), (python, "the reference")):
            on, off = _in_turn(*((job, _UNSCALE, smallest | {"guarded": g}) for g in (True, False)))
            yield Ratio(f"the guard in {language}, 10 x 64", on, "no guard", off, 1.0)
        ours, torch = _in_turn(
            *((job, "Micro.autocast", {"device": device}) for job in (java, python))
        )
        yield Ratio("autocast, enter + exit", ours, "torch", torch, 0.25)
        for waits, loading in ((True, "waits"), (False, "computes")):
            ours, plain = _in_turn(
                *((java, "Loading.step", {"prefetch": p, "waits": waits}) for p in (True, False)),
                milliseconds=_THREADED_MILLISECONDS,
            )
            yield Ratio(f"prefetcher, when loading {loading}", ours, "none", plain, 0.6)


def _in_turn(*entries: _Entry, milliseconds: int = _MILLISECONDS) -> list[Samples]:
    samples = [Samples([]) for _ in entries]
    for _ in range(_TURNS):
        for sample, (job, benchmark, given) in zip(samples, entries, strict=True):
            as_text = {key: str(value) for key, value in given.items()}
            sample.values.append(job.call("measure", benchmark, as_text, milliseconds))
    return samples
