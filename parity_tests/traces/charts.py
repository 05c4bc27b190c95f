"""The charts of a training run, as SVG in data URLs."""

import base64
import io
import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from parity_tests.output.text import printable
from parity_tests.processes.cache import cache_folder

os.environ.setdefault("MPLCONFIGDIR", str(cache_folder() / "matplotlib"))

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from parity_tests.traces.course import Course, Point

# Each narrower than the last, so that curves that coincide can all be seen.
_STYLES = [("#c3cbd6", 5.0), ("#e69f00", 2.4), ("#0b4f8a", 0.9), ("#009e73", 0.4)]


def of_training(record: Course) -> dict[str, str]:
    """By their titles."""
    charts: dict[str, str] = {}
    if not record.steps:
        return charts
    in_java = record.sides["java"].history if "java" in record.sides else []
    if in_java and len(record.phases) > 2:
        charts["All losses, in Java"] = _chart(record, _all_phases)
    for index, phase in enumerate(record.phases):
        title = "Loss" if len(record.phases) == 1 else f"Loss: {phase}"
        charts[title] = _chart(record, partial(_loss, phase=index))
    charts["Scale"] = _chart(record, _scale)
    if in_java and in_java[0].pointers:
        charts["Live native pointers in Java"] = _chart(record, _pointers)
    return charts


def _chart(record: Course, draw: Callable[[Axes, Course], None]) -> str:
    figure = Figure(figsize=(6, 2.9), layout="constrained")
    axes = figure.subplots()
    draw(axes, record)
    steps = [side.divergence.step for side in record.sides.values() if side.divergence]
    if steps:
        axes.axvline(
            min(steps), color="#b3261e", linestyle="--", linewidth=1, label="first difference"
        )
    axes.set_xlabel("step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small", ncols=5, loc="lower left", bbox_to_anchor=(0, 1))
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _plot(axes: Axes, history: list[Point], value: Callable[[Point], float], **style: Any) -> None:
    style.setdefault("marker", "o" if len(history) == 1 else None)
    axes.plot([point.step for point in history], list(map(value, history)), **style)


def _overlaid(axes: Axes, record: Course, value: Callable[[Point], float]) -> None:
    for (name, side), (color, width) in zip(record.sides.items(), _STYLES, strict=False):
        label = " " + printable(name[-30:]).replace("$", r"\$")  # or it may be hidden, or a formula
        _plot(axes, side.history, value, color=color, linewidth=width, label=label)


def _loss(axes: Axes, record: Course, phase: int) -> None:
    _overlaid(axes, record, partial(_loss_of, phase))


def _loss_of(phase: int, point: Point) -> float:
    return point.losses[phase] if phase < len(point.losses) else math.nan


def _all_phases(axes: Axes, record: Course) -> None:
    history = record.sides["java"].history
    for index, phase in enumerate(record.phases):
        _plot(axes, history, partial(_loss_of, index), linewidth=1, label=phase)
    axes.set_yscale("log")


def _scale(axes: Axes, record: Course) -> None:
    _overlaid(axes, record, lambda point: point.scale)
    if marked := [point for point in next(iter(record.sides.values())).history if point.has_skip]:
        _plot(axes, marked, lambda p: p.scale, marker="x", ls="", color="#b3261e", label="skipped")
    axes.set_yscale("log", base=2)


def _pointers(axes: Axes, record: Course) -> None:
    history = record.sides["java"].history
    _plot(axes, history, lambda point: point.pointers or 0, color=_STYLES[2][0], label="java")
    axes.set_ylim(0, 1.2 * max(point.pointers or 1 for point in history))
