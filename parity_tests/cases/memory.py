"""A port must not leak in these loops. ports/run/leaks.py runs each for as long as it takes."""

from collections.abc import Iterator
from typing import NamedTuple

from parity_tests.cases.case import INF, backward, case, iteration, scaler
from parity_tests.protocol import ops


class Loop(NamedTuple):
    """Three iterations that can go on for ever, after a set-up that begins with the scaler."""

    set_up: ops.Program
    calls: ops.Program


def _iteration(gradient: float, region: ops.Enter, *, unscales: bool = False) -> ops.Program:
    return [
        region, ops.Probe(), ops.Exit(), ops.ZeroGrad(), backward(gradient, q=gradient),
        *[ops.Unscale()] * unscales, ops.Step(), ops.Step("b"), ops.Update(),
    ]  # fmt: skip


LOOPS = [
    # The scale grows once and backs off once.
    Loop(
        [scaler(4.0, interval=2), ops.AddParameters(["q"], "b"), ops.NewOptimizer("b", fused=True)],
        [
            *_iteration(0.25, ops.Enter(dtype="float16")),
            *_iteration(-0.25, ops.Enter(), unscales=True),
            *_iteration(INF, ops.Enter(enabled=False)),
            ops.Read(),
            ops.ReplaceOptimizer(),
        ],
    ),
    # It never moves and is never read, since a port may let go of things only then.
    Loop([scaler(4.0, interval=2**31 - 1)], [*iteration(0.25), *iteration(-0.25), *iteration(0.0)]),
]
# A round is 16 windows of so many loops. The next is run only if something still grows.
ROUNDS, WINDOWS = (8, 32, 160), 16

NO_LEAK = case(
    "memory-does-not-grow",
    "What a port keeps alive does not grow with the number of steps, skips, regions or optimizers.",
    ops.CountMemory(),
)
CASES = [NO_LEAK]


def named(loop: ops.Program) -> Iterator[tuple[ops.Op, str]]:
    """A call with no name counts with the next, since one frees what the other makes."""
    skipped = ""
    for op in loop:
        match op:
            case ops.ZeroGrad() | ops.Enter() | ops.Probe():
                yield op, ""
            case ops.Backward():
                skipped = "skipped " if INF in op.gradients[ops.PARAMETER] else ""
                yield op, "scale()"
            case ops.Step():
                yield op, f"{skipped}{'' if op.optimizer == ops.OPTIMIZER else 'fused '}step()"
            case _:
                yield (
                    op,
                    {
                        "exit": "region",
                        "read": "get_scale()",
                        "replace_optimizer": "new optimizer",
                    }.get(op.kind, f"{op.kind}()"),
                )
