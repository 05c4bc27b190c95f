"""Exported models against eager Python, on one thread, and what recording a step costs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from parity_tests.bench.results import Ratio, Samples
from parity_tests.bench.steps import in_turn
from parity_tests.export.command import start_source
from parity_tests.train.own_model import OwnModel
from parity_tests.train.sides import ORACLE, Plan, Side, ask_to_start, start_process
from python_ref.workloads.settings import Settings

SAMPLE = "parity_tests.export.sample:build"
_WARM_UP_SECONDS, _TURNS, _RECORDED_STEPS = 3, 11, 20


def measure(targets: Sequence[str]) -> Iterator[Ratio]:
    with ExitStack() as stack:
        sides = [
            Side(k, [k], [start_process(k, stack, "cpu", is_timed=True)]) for k in (ORACLE, "java")
        ]
        python, java = (side.ranks[0] for side in sides)
        source = start_source(stack)
        for target in targets:
            own = OwnModel(Plan(Settings(target, "fp32", steps=1, clip=1.0)), source, stack)
            for side in sides:
                ask_to_start(side.ranks[0], side.name, own.plan)
                side.ranks[0].receive()
            own.feed(sides)
            seconds = 0.0
            while seconds < _WARM_UP_SECONDS:  # for the JVM's compiler
                seconds += java.call("advance", 1)
            ours, theirs = in_turn(java, python)
            yield Ratio(f"step, {target}, fp32", ours, "Python", theirs, 1.0)
            for name, job in (("Java", java), ("Python", python)) if target == SAMPLE else ():
                job.call("record", 10 * _RECORDED_STEPS)
                recorded, plain = Samples([]), Samples([])
                for _ in range(_TURNS):
                    recorded.values.append(job.call("record", _RECORDED_STEPS) / _RECORDED_STEPS)
                    plain.values.append(job.call("advance", _RECORDED_STEPS) / _RECORDED_STEPS)
                yield Ratio(f"recorded step, {name}", recorded, "not recorded", plain)
