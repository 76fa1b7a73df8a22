"""How tightly the boxes fit, apart from classes and ranking, which a box loss hardly touches."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.metrics import MatchRecord

ByRun = dict[str, dict[int, NDArray[np.float64]]]  # by arm, then by seed


def overlaps_by_object(record: MatchRecord) -> NDArray[np.float64]:
    """With the detection that finds it, or NaN."""
    overlaps, found = np.full(len(record.object_images), np.nan), record.partners >= 0
    overlaps[record.partners[found]] = record.partner_overlaps[found]
    return overlaps


def mean_overlaps(
    overlaps: Mapping[str, Mapping[int, NDArray[np.float64]]],
    object_images: NDArray[np.int64],
    draws: NDArray[np.int32],
) -> tuple[ByRun, NDArray[np.bool_]]:
    """In percent, under each draw of the images. Also which objects count: those that every run finds."""
    common = np.isfinite([own for runs in overlaps.values() for own in runs.values()]).all(axis=0)

    def total(values: NDArray[np.float64] | None) -> NDArray[np.float64]:
        return draws.astype(np.float64) @ np.bincount(object_images[common], values, draws.shape[1])

    counts = total(None)
    with np.errstate(invalid="ignore"):
        means = {
            arm: {seed: 100 * total(own[common]) / counts for seed, own in runs.items()}
            for arm, runs in overlaps.items()
        }
    return means, common
