"""Times the scaler, autocast and the prefetcher by themselves: JMH against torch."""

from collections.abc import Callable, Iterator
from functools import partial

from parity_tests.bench.report import Ratio, in_turn
from parity_tests.processes import java_build, launches
from parity_tests.processes.job import Job, start_job
from parity_tests.processes.natives import wheel_libtorch

_UNSCALE = "Micro.unscaleAndUpdate"
_IN_JAVA = (_UNSCALE, "Micro.multiply", "Micro.eachTensor")
_TENSORS_AND_SIZES = [
    (10, 64),
    (100, 64),
    (1000, 64),
    (10_000, 64),
    (200, 100_000),
    (1, 20_000_000),
]


def measure(device: str) -> Iterator[Ratio]:
    options = launches.jvm_options(java_build.benchmarks_classpath(), as_users_have_it=True)
    in_java = launches.child("bench.micro_java", str(wheel_libtorch()), *options)
    in_python = launches.child("bench.micro_python")
    with start_job("Java", in_java) as java, start_job("torch", in_python) as python:
        timer = partial(_timer, milliseconds=30, device=device)
        in_turn(timer(java, _UNSCALE), turns=33)  # until the JVM's compiler is done
        for tensors, size in _TENSORS_AND_SIZES:
            sized = partial(timer, tensors=tensors, size=size)
            torch, ours, floor, each = in_turn(
                sized(python, _UNSCALE), *(sized(java, name) for name in _IN_JAVA)
            )
            for against, other in (
                ("torch", torch),
                ("the blog port's way", each),
                ("mul_", floor),
            ):
                yield Ratio(f"unscale + update, {tensors:,} x {size:,}", ours, against, other)
        smallest = partial(timer, tensors=10, size=64)  # where a fixed cost shows most
        for job, language in ((java, "Java"), (python, "the reference")):
            on, off = in_turn(*(smallest(job, _UNSCALE, guarded=g) for g in (True, False)))
            yield Ratio(f"the guard in {language}, 10 x 64", on, "no guard", off)
        ours, torch = in_turn(timer(java, "Micro.autocast"), timer(python, "Micro.autocast"))
        yield Ratio("autocast, enter + exit", ours, "torch", torch)
        for waits, loading in ((True, "waits"), (False, "computes")):
            # This takes longer, since a new thread only gets a free core after a while.
            step = partial(_timer, java, "Loading.step", milliseconds=200, waits=waits)
            ours, plain = in_turn(step(prefetch=True), step(prefetch=False))
            yield Ratio(f"prefetcher, when loading {loading}", ours, "none", plain)


def _timer(job: Job, name: str, milliseconds: int, **parameters: object) -> Callable[[], float]:
    names_and_values = [str(word) for pair in parameters.items() for word in pair]
    return partial(job.call, "measure", name, names_and_values, milliseconds)
