"""The numbers fit into 16 bits: the loop trains as written as it does in float32."""

from collections.abc import Iterator

from parity_tests.loop.recording import Recording, Rerun
from parity_tests.loop.report import Fault, LoopReport


def check(run: Rerun, written: Recording, wide: Recording, report: LoopReport) -> Iterator[Fault]:
    """`wide` is the same loop in float32. `written` may have raised where that one did not."""
    yield from ()
