"""This draws the charts of training runs."""

import base64
import io
import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from parity_tests.output.text import printable
from parity_tests.processes.cache import cache_folder
from parity_tests.traces.history import Point

os.environ.setdefault("MPLCONFIGDIR", str(cache_folder() / "matplotlib"))

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Each is narrower than the last, so that curves that coincide can all be seen.
_STYLES = [("#c3cbd6", 5.0), ("#e69f00", 2.4), ("#0b4f8a", 0.9), ("#009e73", 0.4)]
_RED = "#b3261e"
Histories = dict[str, list[Point]]


def draw(histories: Histories, phases: list[str], first_difference: int | None) -> dict[str, str]:
    """Returns the charts by their titles, as SVG in data URLs."""
    charts = {}
    for title, axes in _curves(histories, phases):
        if first_difference is not None:
            axes.axvline(first_difference, color=_RED, ls="--", lw=1, label="first difference")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small", ncols=5, loc=(0, 1.02))
        axes.figure.figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        charts[title] = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return charts


def _curves(histories: Histories, phases: list[str]) -> Iterator[tuple[str, Axes]]:
    in_java = histories.get("java")
    if in_java and len(phases) > 2:
        axes = _new_axes(yscale="log")
        for index, phase in enumerate(phases):
            _plot(axes, in_java, partial(_loss, index), lw=1, label=phase)
        yield "All losses, in Java", axes
    for index, phase in enumerate(phases):
        title = "Loss" if len(phases) == 1 else f"Loss: {phase}"
        yield title, _overlaid(histories, partial(_loss, index))
    axes = _overlaid(histories, lambda point: point.scale)
    axes.set_yscale("log", base=2)
    if skips := [point for point in next(iter(histories.values())) if point.has_skip]:
        _plot(axes, skips, lambda point: point.scale, marker="x", ls="", c=_RED, label="skipped")
    yield "Scale", axes
    if in_java and in_java[0].pointers:
        axes = _new_axes(ylim=(0, 1.2 * max(point.pointers or 1 for point in in_java)))
        _plot(axes, in_java, lambda point: point.pointers or 0, c=_STYLES[2][0], label="java")
        yield "Live native pointers in Java", axes


def _new_axes(**properties: Any) -> Axes:
    figure = Figure(figsize=(6, 2.9), layout="constrained")
    return figure.subplots(subplot_kw={"xlabel": "step", **properties})


def _overlaid(histories: Histories, value: Callable[[Point], float]) -> Axes:
    axes = _new_axes()
    for (name, history), (color, width) in zip(histories.items(), _STYLES, strict=False):
        label = " " + printable(name[-30:]).replace("$", r"\$")  # or it may be hidden, or a formula
        _plot(axes, history, value, c=color, lw=width, label=label)
    return axes


def _plot(axes: Axes, history: list[Point], value: Callable[[Point], float], **style: Any) -> None:
    style.setdefault("marker", "o" if len(history) == 1 else None)
    axes.plot([point.step for point in history], list(map(value, history)), **style)


def _loss(phase: int, point: Point) -> float:
    return point.losses[phase] if phase < len(point.losses) else math.nan
