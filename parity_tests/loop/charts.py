"""This draws the scale, the skips and each module's room."""

import os
from heapq import nlargest

from parity_tests.loop.report import LoopReport
from parity_tests.processes.cache import cache_folder

os.environ.setdefault("MPLCONFIGDIR", str(cache_folder() / "matplotlib"))

from matplotlib.axes import Axes

from parity_tests.output.charts import BLUE, RED, as_image, label, new_axes

_MOST_BARS = 30  # the page lists all modules in a table too


def draw(report: LoopReport) -> dict[str, str]:
    """Returns the charts by their titles."""
    charts = {}
    if report.history and report.has_scaler:
        charts["The scale and the skips, as written"] = as_image(_scale(report))
    if report.room:
        charts["The modules with the largest 16-bit values"] = as_image(_room(report))
    return charts


def _scale(report: LoopReport) -> Axes:
    axes = new_axes()
    axes.set_yscale("log", base=2)
    axes.locator_params("x", integer=True)
    steps, scales = [p.step for p in report.history], [p.scale for p in report.history]
    axes.plot(steps, scales, c=BLUE, drawstyle="steps-post", label="scale")
    skips = [point for point in report.history if point.skipped]
    axes.plot([p.step for p in skips], [p.scale for p in skips], "x", c=RED, label="skipped")
    return axes


def _room(report: LoopReport) -> Axes:
    largest = set(nlargest(_MOST_BARS, report.room, key=report.room.__getitem__))
    shown = {module: value for module, value in report.room.items() if module in largest}
    axes = new_axes(1.2 + 0.18 * len(shown), xscale="log", xlabel="largest value")
    colors = [RED if value > 65504 else BLUE for value in shown.values()]
    axes.barh(range(len(shown)), list(shown.values()), color=colors)
    axes.set_yticks(range(len(shown)), [label(module, 48) for module in shown], fontsize="x-small")
    axes.invert_yaxis()
    axes.axvline(65504, color=RED, ls="--", lw=1, label="float16 ends at 65,504")
    return axes
