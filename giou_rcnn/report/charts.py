"""Charts as SVG elements. Their legends are in the page."""

import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from giou_rcnn.report.page import COLOURS

_MOST_POINTS = 150
_INK, _RULE = "#4a5260", "#e3e6eb"


def new_axes(across: str, up: str) -> Axes:
    axes = Figure(figsize=(4.4, 3.1), layout="constrained").subplots()
    axes.set_xlabel(across, color=_INK)
    axes.set_ylabel(up, color=_INK)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(_RULE)
    axes.tick_params(length=0, pad=5, labelcolor=_INK)
    axes.grid(axis="y", color=_RULE)
    axes.set_axisbelow(True)
    return axes


def as_svg(axes: Axes) -> Markup:
    stream = io.StringIO()
    figure = axes.figure
    assert isinstance(figure, Figure)
    # Text stays text, and the same runs give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "study"}):
        figure.savefig(stream, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = stream.getvalue()
    return Markup(document[document.index("<svg") :])  # matplotlib has escaped its text


def smoothed(table: NDArray[np.float64]) -> NDArray[np.float64]:
    """Few enough columns to draw, as means of neighbours."""
    parts = np.array_split(table, min(table.shape[1], _MOST_POINTS), axis=1)
    return np.array([part.mean(axis=1) for part in parts]).T


def lines(
    across: str,
    up: str,
    curves: Mapping[str, tuple[Sequence[float], Sequence[float]]],
    mark: float | None = None,
) -> Markup:
    """Each in the next of `COLOURS`, with an upright line at `mark`."""
    axes = new_axes(across, up)
    for curve, colour in zip(curves.values(), COLOURS, strict=False):
        at, values = smoothed(np.array(curve, float))
        axes.plot(at, values, "-" if len(at) > 1 else "o", color=colour, linewidth=1.5)
    if mark is not None:
        axes.axvline(mark, color=_INK, linewidth=1, linestyle=":")
    axes.set_ylim(bottom=0)
    return as_svg(axes)
