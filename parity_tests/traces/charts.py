"""This draws the charts of training runs."""

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from parity_tests.processes.cache import cache_folder
from parity_tests.traces.history import Point

os.environ.setdefault("MPLCONFIGDIR", str(cache_folder() / "matplotlib"))

from matplotlib.axes import Axes

from parity_tests.output.charts import BLUE, RED, as_image, label, new_axes

# Each is narrower than the last, so that curves that coincide can all be seen.
_STYLES = [("#c3cbd6", 5.0), ("#e69f00", 2.4), (BLUE, 0.9), ("#009e73", 0.4)]
Histories = dict[str, list[Point]]


def draw(histories: Histories, phases: list[str], first_difference: int | None) -> dict[str, str]:
    """Returns the charts by their titles, as SVG in data URLs."""
    charts = {}
    for title, axes in _curves(histories, phases):
        if first_difference is not None:
            axes.axvline(first_difference, color=RED, ls="--", lw=1, label="first difference")
        charts[title] = as_image(axes)
    return charts


def _curves(histories: Histories, phases: list[str]) -> Iterator[tuple[str, Axes]]:
    in_java = histories.get("java")
    if in_java and len(phases) > 2:
        axes = new_axes(yscale="log")
        for index, phase in enumerate(phases):
            _plot(axes, in_java, partial(_loss, index), lw=1, label=phase)
        yield "All losses, in Java", axes
    for index, phase in enumerate(phases):
        title = "Loss" if len(phases) == 1 else f"Loss: {phase}"
        yield title, _overlaid(histories, partial(_loss, index))
    axes = _overlaid(histories, lambda point: point.scale)
    axes.set_yscale("log", base=2)
    if skips := [point for point in next(iter(histories.values())) if point.has_skip]:
        _plot(axes, skips, lambda point: point.scale, marker="x", ls="", c=RED, label="skipped")
    yield "Scale", axes
    if in_java and in_java[0].pointers:
        axes = new_axes(ylim=(0, 1.2 * max(point.pointers or 1 for point in in_java)))
        _plot(axes, in_java, lambda point: point.pointers or 0, c=_STYLES[2][0], label="java")
        yield "Live native pointers in Java", axes


def _overlaid(histories: Histories, value: Callable[[Point], float]) -> Axes:
    axes = new_axes()
    for (name, history), (color, width) in zip(histories.items(), _STYLES, strict=False):
        _plot(axes, history, value, c=color, lw=width, label=label(name, 30))
    return axes


def _plot(axes: Axes, history: list[Point], value: Callable[[Point], float], **style: Any) -> None:
    style.setdefault("marker", "o" if len(history) == 1 else None)
    axes.plot([point.step for point in history], list(map(value, history)), **style)


def _loss(phase: int, point: Point) -> float:
    return point.losses[phase] if phase < len(point.losses) else math.nan
