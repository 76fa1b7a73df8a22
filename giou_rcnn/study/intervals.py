"""Intervals for the differences between arms, which cover both the seeds and the images scored on.

Seeds and images are crossed: every run is scored on the same images. So the two errors are estimated
apart, and each is scaled by its own t quantile before they are added in quadrature (Banerjee's interval).
Pooling their degrees of freedom would be too hopeful whenever two or three seeds agree by luck.
"""

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

ERROR_RATE = 0.05
ERRATIC_SPREAD = 10.0  # points of AP between an arm's best and worst seed

# An arm's score by seed: on the images as they are, and then on each resample of them.
Samples = Mapping[int, NDArray[np.float64]]


@dataclass(frozen=True)
class Interval:
    """One arm's score less another's, in points of AP. The ends are NaN where they cannot be estimated."""

    difference: float
    low: float
    high: float
    seeds: int  # that both arms finished; with one, the interval covers only the images
    seed_margin: float
    image_margin: float

    @property
    def measurable(self) -> bool:
        return self.seeds > 1 and (self.low > 0 or self.high < 0)


def compare_arms(arms: Mapping[str, Samples], images: int) -> dict[tuple[str, str], Interval]:
    """Each arm against each earlier one that shares a seed with it. The intervals hold all at once.

    `images` counts those with objects that bear on the score.
    """
    pairs = [(arm, other) for other, arm in combinations(arms, 2) if arms[arm].keys() & arms[other].keys()]
    error_rate = ERROR_RATE / max(len(pairs), 1)  # Bonferroni
    erratic = erratic_arms({arm: [scores[0] for scores in arms[arm].values()] for arm in arms})
    intervals = {}
    for arm, other in pairs:
        seeds = sorted(arms[arm].keys() & arms[other].keys())
        differences = np.array([arms[arm][seed] - arms[other][seed] for seed in seeds])
        observed, count = differences[:, 0], len(seeds)
        seed_margin = 0.0
        if count > 1:
            pool = {name: arms[name] for name in arms if name in (arm, other) or name not in erratic}
            run_variance, freedom = _run_variance(pool)
            # All arms together tell the noise better than two do, unless these two are the noisy ones.
            seed_margin = max(
                _margin(2 * run_variance / count, freedom, error_rate),
                _margin(observed.var(ddof=1) / count, count - 1, ERROR_RATE),
            )
        # The bootstrap divides by n where an unbiased variance divides by n - 1.
        image_variance = _image_variance(differences[:, 1:]) * images / max(images - 1, 1)
        image_margin = _margin(image_variance, images - 1, error_rate)
        mean, margin = float(observed.mean()), math.hypot(seed_margin, image_margin)
        intervals[arm, other] = Interval(mean, mean - margin, mean + margin, count, seed_margin, image_margin)
    return intervals


def erratic_arms(scores: Mapping[str, Collection[float]]) -> list[str]:
    """Arms with a collapsed run or the like, whose scatter says nothing of the others'."""
    spreads = {arm: float(np.ptp(list(runs))) for arm, runs in scores.items() if len(runs) > 1}
    usual = statistics.median_low(spreads.values()) if spreads else 0
    return [arm for arm, spread in spreads.items() if spread > max(ERRATIC_SPREAD, 5 * usual)]


def _margin(variance: float, freedom: int, error_rate: float) -> float:
    return float(stdtrit(freedom, 1 - error_rate / 2)) * math.sqrt(variance)


def _run_variance(arms: Mapping[str, Samples]) -> tuple[float, int]:
    """The scatter of runs that neither their arm nor their seed explains, and its degrees of freedom."""
    runs = [(arm, seed) for arm in arms for seed in arms[arm]]
    if not runs:
        return math.nan, 0
    seeds = sorted({seed for _, seed in runs})
    design = np.array([[arm == a for a in arms] + [seed == s for s in seeds] for arm, seed in runs], float)
    scores = np.array([arms[arm][seed][0] for arm, seed in runs])
    effects, _, rank, _ = np.linalg.lstsq(design, scores, rcond=None)
    freedom = len(runs) - int(rank)
    return float(np.sum((scores - design @ effects) ** 2)) / max(freedom, 1), freedom


def _image_variance(resampled: NDArray[np.float64]) -> float:
    """Of (seeds, resamples) differences, the part that the seeds share: their scatter holds the rest."""
    resampled = resampled[:, np.isfinite(resampled).all(axis=0)]  # a resample may lack a rare class
    if len(resampled) == 1:
        return float(resampled.var(ddof=1))
    between_seeds = np.cov(resampled)[np.triu_indices(len(resampled), 1)]
    return max(float(between_seeds.mean()), 0.0)
