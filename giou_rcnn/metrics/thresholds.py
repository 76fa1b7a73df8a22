"""Precision, recall and F1 against the minimum score, and the confusion of classes at one such score."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.metrics.errors import Kind, Outcomes
from giou_rcnn.metrics.matching import MatchRecord

BACKGROUND = -1  # in place of a class


# Finer at the top, where a confident model has most of its scores.
_STEPS = np.r_[np.arange(100) / 100, np.arange(991, 1000) / 1000, np.arange(9991, 10_000) / 10_000]


class Counts(NamedTuple):
    """Of the detections that score above each threshold."""

    right: NDArray[np.int64]  # (..., thresholds)
    kept: NDArray[np.int64]
    objects: NDArray[np.int64]  # (..., 1)

    def overall(self) -> dict[str, NDArray[np.float64]]:
        """F1 is the classes' own, weighted by objects. Pooled, it can favour silencing whole classes."""
        f1 = (np.nan_to_num(self.curves()["f1"]) * self.objects).sum(axis=0) / self.objects.sum()
        return Counts(*(column.sum(axis=0) for column in self)).curves() | {"f1": f1}

    def curves(self) -> dict[str, NDArray[np.float64]]:
        """In percent. Without detections there is no precision, and without objects no recall."""
        with np.errstate(invalid="ignore"):
            return {
                "precision": 100 * self.right / self.kept,
                "recall": 100 * self.right / self.objects,
                "f1": 200 * self.right / (self.kept + self.objects),
            }


def thresholds_for(scores: NDArray[np.float64], least: float | None) -> NDArray[np.float64]:
    """From `least`, under which the detector has kept nothing. By default, just under its lowest score."""
    low, high = scores.min(initial=0), scores.max(initial=1)  # some detectors use other ranges
    thresholds = low + _STEPS * (high - low)
    if least is None:
        least = thresholds[thresholds < scores.min(initial=high)].max(initial=low)
    return thresholds[thresholds >= min(least, thresholds[-1])]


def counts_by_class(outcomes: Outcomes, record: MatchRecord, thresholds: NDArray[np.float64]) -> Counts:
    classes, bins = len(record.class_names), len(thresholds) + 1
    cells = outcomes.classes * bins + np.searchsorted(thresholds, outcomes.scores)

    def above(flags: NDArray[np.bool_]) -> NDArray[np.int64]:
        table = np.bincount(cells[flags], minlength=classes * bins).reshape(classes, bins)
        return table[:, :0:-1].cumsum(axis=1)[:, ::-1]

    objects = np.bincount(record.object_classes[outcomes.counted], minlength=classes)
    return Counts(
        above(outcomes.kinds == Kind.RIGHT), above(outcomes.kinds != Kind.EXCUSED), objects[:, None]
    )


def best_place(f1: NDArray[np.float64]) -> int | None:
    """The middle one of equals, which has the most room on either side. None if nothing is ever right."""
    f1 = np.nan_to_num(f1)
    best = np.flatnonzero(f1 == f1.max())
    return int(best[len(best) // 2]) if f1.any() else None


def confusion(outcomes: Outcomes, record: MatchRecord, threshold: float) -> Counter[tuple[int, int]]:
    """By labelled and detected class. Each object and each detection above the threshold counts once."""
    kept, unfound = outcomes.scores > threshold, outcomes.counted & (outcomes.found_at <= threshold)
    mistaken = np.flatnonzero(kept & (outcomes.kinds == Kind.CLASS))
    mistaken = mistaken[np.argsort(-outcomes.scores[mistaken], kind="stable")]
    mistaken = mistaken[unfound[outcomes.targets[mistaken]]]
    mistaken = mistaken[np.unique(outcomes.targets[mistaken], return_index=True)[1]]
    unfound[outcomes.targets[mistaken]] = False

    labelled = np.where(outcomes.kinds == Kind.RIGHT, outcomes.classes, BACKGROUND)
    labelled[mistaken] = record.object_classes[outcomes.targets[mistaken]]
    kept &= outcomes.kinds != Kind.EXCUSED
    pairs = Counter(zip(labelled[kept].tolist(), outcomes.classes[kept].tolist(), strict=True))
    return pairs + Counter((index, BACKGROUND) for index in record.object_classes[unfound].tolist())
