"""How much of a difference in AP is owed to the choice of test images."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.errors import UserError
from giou_rcnn.metrics.ap import average_precision, mean_over_classes
from giou_rcnn.metrics.matching import MatchRecord
from giou_rcnn.metrics.protocols import THRESHOLD_PERCENTS

LEAST_RESAMPLES = 100  # with fewer, each end of a 95% interval rests on one or two of them


@dataclass(frozen=True)
class Difference:
    """One run's score less the baseline's, in points of AP, with its 95% interval."""

    run: str
    baseline: str
    table: str
    metric: str
    run_score: float
    baseline_score: float
    difference: float
    low: float
    high: float
    distinguishable: bool  # the interval excludes zero


def resample_images(image_count: int, resamples: int = 1000, seed: int = 0) -> NDArray[np.int32]:
    """(resamples, images): how often each image is drawn. Runs scored under the same draws are paired."""
    generator = np.random.default_rng(seed)
    counts = np.empty((resamples, image_count), np.int32)
    for row in counts:
        row[:] = np.bincount(generator.integers(image_count, size=image_count), minlength=image_count)
    return counts


def interval(resampled: NDArray[np.float64]) -> tuple[float, float]:
    """The middle 95% of a statistic's resampled values, less those that are NaN for want of objects."""
    # NumPy's default percentiles would enclose only 94% of the distribution behind 200 values.
    low, high = np.nanpercentile(resampled, [2.5, 97.5], method="weibull")
    return float(low), float(high)


def compare(
    runs: Mapping[str, Mapping[str, MatchRecord]], resamples: int = 1000, seed: int = 0
) -> list[Difference]:
    """Each later run against the first, in AP and AP75, by a paired bootstrap over images.

    `runs` maps a name to what `match` returned for it, all against the same ground truth.
    """
    if len(runs) < 2:
        raise UserError("a comparison needs at least two runs")
    if resamples < LEAST_RESAMPLES:
        raise UserError(f"a 95% interval needs at least {LEAST_RESAMPLES} resamples, not {resamples}")
    if seed < 0:
        raise UserError(f"the seed must not be negative, but is {seed}")
    baseline, *others = runs
    # The authors' crowd rule serves to reproduce their figures; it would only repeat the verdict on GIoU.
    tables = [t for t in runs[baseline] if t != "bbox_giou_paper" and all(t in run for run in runs.values())]
    if not tables:
        raise UserError("some runs have only boxes and others only masks")
    record = runs[baseline][tables[0]]
    if len(np.unique(record.object_images[record.object_counts[0]])) < 2:
        raise UserError("resampling needs at least two images with objects")
    draws = resample_images(record.image_count, resamples, seed)
    draws = np.vstack([np.ones_like(draws[0]), draws])  # row 0 is the data as it is

    scores = {(name, table): _headline(run[table], draws) for name, run in runs.items() for table in tables}
    differences = []
    for name in others:
        for table in tables:
            for metric, before in scores[baseline, table].items():
                after = scores[name, table][metric]
                change = after - before
                low, high = interval(change[1:])
                observed = float(after[0]), float(before[0]), float(change[0])
                differences.append(
                    Difference(name, baseline, table, metric, *observed, low, high, low > 0 or high < 0)
                )
    return differences


def _headline(record: MatchRecord, draws: NDArray[np.int32]) -> dict[str, NDArray[np.float64]]:
    per_threshold = mean_over_classes(average_precision(record, draws))
    return {"AP": per_threshold.mean(axis=1), "AP75": per_threshold[:, THRESHOLD_PERCENTS.index(75)]}
