"""The charts of a training run, as SVG in data URLs."""

import base64
import io
import os
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

from parity_tests.subjects.cache import cache_folder

os.environ.setdefault("MPLCONFIGDIR", str(cache_folder() / "matplotlib"))

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from parity_tests.runs.record import Point, Record
from parity_tests.runs.sides import ORACLE

# Each narrower than the last, so that curves that coincide can all be seen.
_STYLES = {
    "torch": ("#c3cbd6", 5.0),
    "reference": ("#e69f00", 2.4),
    "java": ("#0b4f8a", 0.9),
    "mixed": ("#009e73", 0.4),
}


def of_training(record: Record) -> dict[str, str]:
    """By their titles."""
    charts = {}
    if record.plan.settings.workload == "optimizers":
        charts["The four optimizers, in Java"] = _chart(record, _all_phases)
    for index, phase in enumerate(record.phases):
        title = "Loss" if len(record.phases) == 1 else f"Loss: {phase}"
        charts[title] = _chart(record, partial(_loss, phase=index))
    charts["Scale"] = _chart(record, _scale)
    charts["Live native pointers in Java"] = _chart(record, _pointers)
    return charts


def _chart(record: Record, draw: Callable[[Axes, Record], None]) -> str:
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
    marker = "o" if len(history) == 1 else None
    axes.plot([point.step for point in history], list(map(value, history)), marker=marker, **style)


def _overlaid(axes: Axes, record: Record, value: Callable[[Point], float]) -> None:
    for name, side in record.sides.items():
        color, width = _STYLES[name]
        _plot(axes, side.history, value, color=color, linewidth=width, label=name)


def _loss(axes: Axes, record: Record, phase: int) -> None:
    _overlaid(axes, record, lambda point: point.losses[phase])


def _all_phases(axes: Axes, record: Record) -> None:
    history = record.sides["java"].history
    for index, phase in enumerate(record.phases):
        _plot(
            axes,
            history,
            partial(lambda i, point: point.losses[i], index),
            linewidth=1,
            label=phase,
        )
    axes.set_yscale("log")


def _scale(axes: Axes, record: Record) -> None:
    _overlaid(axes, record, lambda point: point.scale)
    history = record.sides[ORACLE].history
    steps = [point.step for point in history]
    marked = {
        history[bisect_left(steps, step)].step: history[bisect_left(steps, step)].scale
        for step in record.skipped_steps
    }
    if marked:
        axes.plot(list(marked), list(marked.values()), "x", color="#b3261e", label="skipped")
    axes.set_yscale("log", base=2)


def _pointers(axes: Axes, record: Record) -> None:
    history = record.sides["java"].history
    _plot(axes, history, lambda point: point.pointers or 0, color=_STYLES["java"][0], label="java")
    axes.set_ylim(0, 1.2 * max(point.pointers or 1 for point in history))
