"""Tells which situations each op of a program is in, from the ops and the oracle's answers."""

from collections.abc import Sequence

from parity_tests.cases.situation import Situation
from parity_tests.ports.situations.regions import RegionHistory
from parity_tests.ports.situations.scaling import ScalerHistory
from parity_tests.protocol import ops
from parity_tests.protocol.answers import Observation
from parity_tests.protocol.world import World

_ALWAYS = {
    ops.CollectGarbage: Situation.GARBAGE_COLLECTION,
    ops.StopReading: Situation.UNREAD,
    ops.RunOperator: Situation.OPERATOR,
    ops.CallInRegion: Situation.WRAPPED_CALL,
    ops.LookAround: Situation.SURROUNDINGS,
    ops.CountMemory: Situation.LEAK,
}


def situations(program: ops.Program, expected: Sequence[Observation]) -> list[set[Situation]]:
    world = World()
    scaling, regions = ScalerHistory(world), RegionHistory(world)
    before = Observation(rejected=False)
    found = []
    for op, after in zip(program, expected, strict=False):
        here = {*scaling.follow(op, before, after), *regions.follow(op, before, after)}
        if world.depth and isinstance(op, ops.ScalerOp):
            here.add(Situation.SCALER_IN_REGION)
        if type(op) in _ALWAYS:
            here.add(_ALWAYS[type(op)])
        found.append(here)
        world.take(op)
        before = after
    return found
