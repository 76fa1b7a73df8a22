"""The report's charts, as SVG elements. Their legend is in the page."""

import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from giou_rcnn.metrics.protocols import THRESHOLD_PERCENTS
from giou_rcnn.study.scores import Scores

Colours = Mapping[str, str]  # by arm
Curve = Mapping[int, float]  # by step

_THRESHOLDS = [percent / 100 for percent in THRESHOLD_PERCENTS]
_MOST_POINTS = 150
_INK, _RULE = "#4a5260", "#e3e6eb"


def ap_against_threshold(scores: Scores, colours: Colours) -> Markup:
    axes = _axes("Overlap threshold", "AP")
    for arm in scores.headline.mean:
        for table, line in ((scores.table, "-"), (f"{scores.table}_giou", "--")):
            means = [scores.measures[f"{table}/AP{percent}"].mean[arm] for percent in THRESHOLD_PERCENTS]
            axes.plot(_THRESHOLDS, means, line, color=colours[arm], linewidth=1.3)
    axes.set_ylim(bottom=0)
    return _svg(axes)


def gain_against_threshold(scores: Scores, colours: Colours) -> Markup:
    baseline, *rivals = scores.headline.mean
    axes = _axes("Overlap threshold", f"Difference in AP from {baseline}")
    axes.axhline(0, color=colours[baseline], linewidth=1.3)
    for place, arm in enumerate(rivals):
        found = [
            scores.measures[f"{scores.table}/AP{percent}"].between(arm, baseline)
            for percent in THRESHOLD_PERCENTS
        ]
        if intervals := list(filter(None, found)):
            beside = np.array(_THRESHOLDS) + 0.02 * ((place + 0.5) / len(rivals) - 0.5)
            lows, highs = [each.low for each in intervals], [each.high for each in intervals]
            axes.vlines(beside, lows, highs, color=colours[arm], linewidth=1.3, alpha=0.4)
            axes.plot(
                beside, [each.difference for each in intervals], ".-", color=colours[arm], linewidth=1.3
            )
    return _svg(axes)


def ap_by_seed(scores: Scores, colours: Colours) -> Markup:
    by_arm = scores.headline.by_seed
    axes = _axes("", "AP")
    for seed in sorted({seed for runs in by_arm.values() for seed in runs}):
        axes.plot([runs.get(seed, np.nan) for runs in by_arm.values()], color="#c3c8d1", linewidth=1)
    for place, (arm, runs) in enumerate(by_arm.items()):
        axes.plot([place] * len(runs), list(runs.values()), "o", color=colours[arm])
    axes.set_xticks(range(len(by_arm)), list(by_arm), rotation=45 if len(by_arm) > 5 else 0)
    axes.set_xlim(-0.5, len(by_arm) - 0.5)
    return _svg(axes)


def training_curves(curves: Mapping[str, Sequence[Curve]], colours: Colours) -> Markup:
    """The mean of each arm's runs, within their range."""
    axes = _axes("Training step", "Foreground IoU")
    for arm, runs in curves.items():
        # A resumed run has a row of its own at the step where it stopped.
        steps = sorted(set(runs[0]).intersection(*runs))
        table = np.array([steps, *([run[step] for step in steps] for run in runs)], float)
        parts = np.array_split(table, min(len(steps), _MOST_POINTS), axis=1)
        smoothed = np.array([part.mean(axis=1) for part in parts]).T
        at, values = smoothed[0], smoothed[1:]
        axes.fill_between(at, values.min(0), values.max(0), color=colours[arm], alpha=0.15, linewidth=0)
        axes.plot(at, values.mean(0), "-" if len(at) > 1 else "o", color=colours[arm], linewidth=1.3)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    return _svg(axes)


def _axes(across: str, up: str) -> Axes:
    axes = Figure(figsize=(4.4, 3.1), layout="constrained").subplots()
    axes.set_xlabel(across, color=_INK)
    axes.set_ylabel(up, color=_INK)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(_RULE)
    axes.tick_params(length=0, pad=5, labelcolor=_INK)
    axes.grid(axis="y", color=_RULE)
    axes.set_axisbelow(True)
    return axes


def _svg(axes: Axes) -> Markup:
    stream = io.StringIO()
    figure = axes.figure
    assert isinstance(figure, Figure)
    # Text stays text, and the same runs give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "study"}):
        figure.savefig(stream, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = stream.getvalue()
    return Markup(document[document.index("<svg") :])  # matplotlib has escaped its text
