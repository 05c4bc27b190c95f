"""Tells which situations each op of a program is in, from the ops and torch's answers alone."""

from collections.abc import Sequence

from parity_tests.cases.situation import Situation
from parity_tests.harness.bench import SCALER_CALLS, Bench
from parity_tests.harness.situations.regions import RegionHistory
from parity_tests.harness.situations.scaling import ScalerHistory
from parity_tests.protocol import ops
from parity_tests.protocol.answers import Observation


def situations(program: ops.Program, expected: Sequence[Observation]) -> list[set[Situation]]:
    bench = Bench()
    scaling, regions = ScalerHistory(bench), RegionHistory(bench)
    before = Observation(rejected=False)
    found = []
    for op, after in zip(program, expected, strict=False):
        here = {*scaling.follow(op, before, after), *regions.follow(op, before, after)}
        if bench.depth and isinstance(op, SCALER_CALLS):
            here.add(Situation.SCALER_IN_REGION)
        if isinstance(op, ops.CollectGarbage):
            here.add(Situation.GARBAGE_COLLECTION)
        found.append(here)
        bench.take(op)
        before = after
    return found
