"""The order in which detections claim objects and enter the precision-recall curve."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.columns import Detections, GroundTruth
from giou_rcnn.data.ids import id_order
from giou_rcnn.jit import compiled


@dataclass(frozen=True)
class Ranking:
    """Detections by class, then by falling score. Ties go by image id, then by input order."""

    rows: NDArray[np.int64]  # (ranked,): positions in the `Detections`
    images: NDArray[np.int32]  # (ranked,)
    places: NDArray[np.int32]  # (ranked,): 0 for the best detection of its image and class
    class_starts: NDArray[np.int64]  # (classes + 1,)


def rank(truth: GroundTruth, detections: Detections, limit: int | None) -> Ranking:
    """Sort the detections, and keep the best `limit` of each image and class."""
    ids = truth.image_ids
    by_id = sorted(range(len(ids)), key=lambda image: id_order(ids[image]))
    by_image = np.argsort(np.argsort(np.array(by_id, int))[detections.image_index], kind="stable")
    class_starts = _class_starts(detections.class_index, len(truth.class_names))
    rows, scores = np.empty_like(by_image), np.empty(len(by_image))
    images, places = np.empty((2, len(rows)), np.int32)
    columns = detections.class_index, detections.image_index, detections.scores
    _deal_by_class(by_image, *columns, class_starts.copy(), rows, images, scores)
    for start, end in pairwise(class_starts):
        order = _by_falling_score(scores[start:end])
        rows[start:end], images[start:end] = rows[start:end][order], images[start:end][order]
    _count_places(images, class_starts, np.zeros(len(ids), np.int32), places)

    if limit is not None and places.max(initial=0) >= limit:
        kept = np.flatnonzero(places < limit)
        return Ranking(rows[kept], images[kept], places[kept], np.searchsorted(kept, class_starts))
    return Ranking(rows, images, places, class_starts)


def group_by_class(
    class_index: NDArray[np.int64], classes: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The stable order by class, and where each class starts in it."""
    # NumPy sorts integers of up to 16 bits by radix.
    order = np.argsort(class_index.astype(np.min_scalar_type(classes)), kind="stable")
    return order, _class_starts(class_index, classes)


def _class_starts(class_index: NDArray[np.int64], classes: int) -> NDArray[np.int64]:
    return np.concatenate([[0], np.bincount(class_index, minlength=classes).cumsum()])


def _by_falling_score(scores: NDArray[np.float64]) -> NDArray[np.int64]:
    """A stable order from two unstable sorts, which NumPy vectorises and its stable one not."""
    order = np.argsort(scores)[::-1]
    ranked = scores[order]
    tie_group = np.zeros(len(order), np.int64)
    np.cumsum(ranked[1:] != ranked[:-1], out=tie_group[1:])
    return np.sort(tie_group << 32 | order) & 0xFFFFFFFF


@compiled
def _deal_by_class(
    order: NDArray,
    class_index: NDArray,
    image_index: NDArray,
    all_scores: NDArray,
    next_slot: NDArray,
    rows: NDArray,
    images: NDArray,
    scores: NDArray,
) -> None:
    """A counting sort that reads the columns once, where gathering class by class would miss the cache."""
    for row in order:
        slot = next_slot[class_index[row]]
        next_slot[class_index[row]] += 1
        rows[slot], images[slot], scores[slot] = row, image_index[row], all_scores[row]


@compiled
def _count_places(images: NDArray, class_starts: NDArray, seen: NDArray, places: NDArray) -> None:
    for category in range(len(class_starts) - 1):
        for detection in range(class_starts[category], class_starts[category + 1]):
            places[detection] = seen[images[detection]]
            seen[images[detection]] += 1
        for detection in range(class_starts[category], class_starts[category + 1]):
            seen[images[detection]] = 0
