"""This is what the charts of all pages have in common."""

import base64
import io
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from parity_tests.output.text import printable

RED, BLUE = "#b3261e", "#0b4f8a"


def new_axes(height: float = 2.9, **properties: Any) -> Axes:
    figure = Figure(figsize=(6, height), layout="constrained")
    return figure.subplots(subplot_kw={"xlabel": "step", **properties})


def label(text: str, longest: int) -> str:
    """Returns a user's text so that it is neither hidden nor taken for a formula."""
    return " " + printable(text[-longest:]).replace("$", r"\$")


def as_image(axes: Axes) -> str:
    """Returns the chart as SVG in a data URL."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small", ncols=5, loc="lower left", bbox_to_anchor=(0, 1))
    axes.figure.figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
