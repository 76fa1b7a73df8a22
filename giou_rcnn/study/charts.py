"""The report's charts, as SVG elements. Their legend is in the page."""

from collections.abc import Mapping, Sequence

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator

from giou_rcnn.metrics.protocols import THRESHOLD_PERCENTS
from giou_rcnn.report.charts import as_svg, new_axes, smoothed
from giou_rcnn.study.scores import Scores

Colours = Mapping[str, str]  # by arm
Curve = Mapping[int, float]  # by step

_THRESHOLDS = [percent / 100 for percent in THRESHOLD_PERCENTS]


def ap_against_threshold(scores: Scores, colours: Colours) -> Markup:
    axes = new_axes("Overlap threshold", "AP")
    for arm in scores.headline.mean:
        for table, line in ((scores.table, "-"), (f"{scores.table}_giou", "--")):
            means = [scores.measures[f"{table}/AP{percent}"].mean[arm] for percent in THRESHOLD_PERCENTS]
            axes.plot(_THRESHOLDS, means, line, color=colours[arm], linewidth=1.3)
    axes.set_ylim(bottom=0)
    return as_svg(axes)


def gain_against_threshold(scores: Scores, colours: Colours) -> Markup:
    baseline, *rivals = scores.headline.mean
    axes = new_axes("Overlap threshold", f"Difference in AP from {baseline}")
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
    return as_svg(axes)


def ap_by_seed(scores: Scores, colours: Colours) -> Markup:
    by_arm = scores.headline.by_seed
    axes = new_axes("", "AP")
    for seed in sorted({seed for runs in by_arm.values() for seed in runs}):
        axes.plot([runs.get(seed, np.nan) for runs in by_arm.values()], color="#c3c8d1", linewidth=1)
    for place, (arm, runs) in enumerate(by_arm.items()):
        axes.plot([place] * len(runs), list(runs.values()), "o", color=colours[arm])
    axes.set_xticks(range(len(by_arm)), list(by_arm), rotation=45 if len(by_arm) > 5 else 0)
    axes.set_xlim(-0.5, len(by_arm) - 0.5)
    return as_svg(axes)


def training_curves(curves: Mapping[str, Sequence[Curve]], colours: Colours, measure: str) -> Markup:
    """The mean of each arm's runs, within their range."""
    axes = new_axes("Training step", measure)
    for arm, runs in curves.items():
        # A resumed run has a row of its own at the step where it stopped.
        steps = sorted(set(runs[0]).intersection(*runs))
        table = np.array([steps, *([run[step] for step in steps] for run in runs)], float)
        table = smoothed(table)
        at, values = table[0], table[1:]
        axes.fill_between(at, values.min(0), values.max(0), color=colours[arm], alpha=0.15, linewidth=0)
        axes.plot(at, values.mean(0), "-" if len(at) > 1 else "o", color=colours[arm], linewidth=1.3)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    return as_svg(axes)
