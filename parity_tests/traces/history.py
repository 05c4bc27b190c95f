"""This keeps the curves of a run, in memory that does not grow with its length."""

import msgspec

from parity_tests.traces.trace import Line

_MOST_POINTS, _MOST_LOSSES = 1000, 8


class Point(msgspec.Struct):
    step: int
    losses: list[float]
    scale: float
    pointers: int | None = None
    has_skip: bool = False  # here, or at a step before it that has no point


def extend(history: list[Point], steps: int, line: Line, pointers: int | None) -> None:
    """Adds a line to the history of so many steps. The last step of each stride stands for it."""
    losses = (line.losses or [])[:_MOST_LOSSES]
    point = Point(line.step, losses, line.scale, pointers, any(line.skipped))
    stride = 2 ** (steps // _MOST_POINTS).bit_length()
    if steps % stride:
        point.has_skip |= history.pop().has_skip
    history.append(point)
    if steps + 1 == stride * _MOST_POINTS:
        for dropped, kept in zip(history[::2], history[1::2], strict=True):
            kept.has_skip |= dropped.has_skip
        del history[::2]
