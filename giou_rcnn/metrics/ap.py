"""Average precision and recall from a match record, with each image counted any number of times."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.errors import UserError
from giou_rcnn.jit import compiled
from giou_rcnn.metrics.matching import MatchRecord
from giou_rcnn.metrics.protocols import ALL_THRESHOLDS, SIZES, THRESHOLD_PERCENTS, Protocol

_WORTH_THREADS = 20_000  # detections; with fewer, the threads mostly wait for the interpreter's lock
_BITS_SET = np.array([bits.bit_count() for bits in range(ALL_THRESHOLDS + 1)])


def average_precision(
    record: MatchRecord, resamples: NDArray[np.int32] | None = None, size: str = "all"
) -> NDArray[np.float64]:
    """AP in percent, of shape (classes, thresholds); NaN for a class without objects of that size.

    Given `resamples` (resamples, images), how often each image is drawn, the shape is
    (resamples, classes, thresholds).
    """
    row = list(SIZES).index(size)
    ranking, classes = record.ranking, len(record.class_names)
    if resamples is not None and resamples.shape[1:] != (record.image_count,):
        raise UserError(f"resamples of shape {resamples.shape} do not fit {record.image_count} images")

    matched = np.flatnonzero(record.hits[row] | record.excused[row])
    positions, hits, excused = (
        record.candidates[matched],
        record.hits[row, matched],
        record.excused[row, matched],
    )
    matched_starts = np.searchsorted(positions, ranking.class_starts)
    counts = np.flatnonzero(record.object_counts[row])
    object_images, object_classes = record.object_images[counts], record.object_classes[counts]
    recall_points = np.array(record.protocol.recall_points, np.float64)

    def score(draws: NDArray[np.int32]) -> NDArray[np.float64]:
        draws = np.ascontiguousarray(draws, np.int32)
        running = np.empty(np.diff(ranking.class_starts).max(initial=0), np.int32)
        scratch = np.empty((7, np.diff(matched_starts).max(initial=0)), np.int64)
        ranked = ranking.images, record.in_size[row], ranking.class_starts
        fixed = *ranked, positions, hits, excused, matched_starts, recall_points, running, scratch
        result = np.full((len(draws), classes, len(THRESHOLD_PERCENTS)), np.nan)
        for weights, aps in zip(draws, result, strict=True):
            objects = np.bincount(object_classes, weights[object_images], classes).astype(np.int64)
            _score_classes(weights, objects, *fixed, aps)
        return 100 * result

    if resamples is None:
        return score(np.ones((1, record.image_count), np.int32))[0]
    if len(ranking.rows) < _WORTH_THREADS:
        return score(resamples)
    threads = min(os.cpu_count() or 1, 8)
    with ThreadPoolExecutor(threads) as pool:
        return np.concatenate(list(pool.map(score, np.array_split(resamples, 4 * threads))))


def average_recall(record: MatchRecord, size: str = "all", best: int | None = None) -> NDArray[np.float64]:
    """Recall in percent per class, averaged over thresholds, of the `best` detections per image and class."""
    row = list(SIZES).index(size)
    found = _BITS_SET[record.hits[row]]
    if best is not None:
        found *= record.ranking.places[record.candidates] < best
    found = np.diff(np.r_[0, found.cumsum()][np.searchsorted(record.candidates, record.ranking.class_starts)])
    objects = np.bincount(record.object_classes, record.object_counts[row], len(record.class_names))
    with np.errstate(invalid="ignore"):
        return 100 * found / (objects * len(THRESHOLD_PERCENTS))


def ap_of_ranking(is_right: NDArray[np.bool_], objects: int, protocol: Protocol) -> float:
    """Of one class's detections, in order of falling score."""
    places = np.flatnonzero(is_right) + 1
    recall_points = np.array(protocol.recall_points, np.float64)
    return 100 * _integrate(np.arange(1, len(places) + 1), places, objects, recall_points)


def mean_over_classes(values: NDArray[np.float64], axis: int = -2) -> NDArray[np.float64]:
    """The mean over the classes that have objects; NaN, without a warning, where none has."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.isfinite(values).sum(axis)


@compiled
def _score_classes(
    weights: NDArray,
    objects: NDArray,
    images: NDArray,
    in_size: NDArray,
    class_starts: NDArray,
    positions: NDArray,
    hits: NDArray,
    excused: NDArray,
    matched_starts: NDArray,
    recall_points: NDArray,
    running: NDArray,
    scratch: NDArray,
    result: NDArray,
) -> None:
    """One pass counts every detection as wrong; each threshold then corrects for the few that matched."""
    weight, assumed, assumed_so_far, hit_bits = scratch[0], scratch[1], scratch[2], scratch[3]
    not_wrong_bits, right, total = scratch[4], scratch[5], scratch[6]
    for category in range(len(objects)):
        if objects[category] == 0:
            continue
        start, end = class_starts[category], class_starts[category + 1]
        _running_total(weights, images[start:end], in_size[start:end], running)
        # The loops below do without branches, which would be unpredictable: a slot is written in any
        # case, and kept by moving on. Unsigned counters spare Numba its test for negative indices.
        drawn = np.uint64(0)
        for i in range(matched_starts[category], matched_starts[category + 1]):
            detection = positions[i]
            times = weights[images[detection]]
            weight[drawn], assumed[drawn] = times, times * in_size[detection]
            assumed_so_far[drawn] = running[detection - start]
            hit_bits[drawn], not_wrong_bits[drawn] = hits[i], hits[i] | excused[i]
            drawn += np.uint64(times > 0)

        for threshold in range(result.shape[1]):
            points, found, not_wrong = np.uint64(0), 0, 0
            for j in range(drawn):
                hit = (hit_bits[j] >> threshold) & 1
                found += weight[j] * hit
                not_wrong += assumed[j] * ((not_wrong_bits[j] >> threshold) & 1)
                right[points], total[points] = found, found + assumed_so_far[j] - not_wrong
                points += np.uint64(hit)
            curve = right[:points], total[:points]
            result[category, threshold] = _integrate(*curve, objects[category], recall_points)


@compiled
def _running_total(weights: NDArray, images: NDArray, in_size: NDArray, running: NDArray) -> None:
    so_far = 0
    for i in range(len(images)):
        so_far += weights[np.uint64(images[i])] * in_size[i]
        running[i] = so_far


@compiled
def _integrate(right: NDArray, total: NDArray, objects: int, recall_points: NDArray) -> float:
    """The mean of the precision envelope, which changes only at true positives. Walks from the last one."""
    envelope = area = sampled = 0.0
    waiting = len(recall_points)
    for i in range(len(right) - 1, -1, -1):
        recall = right[i] / objects
        while waiting and recall_points[waiting - 1] > recall:
            sampled += envelope
            waiting -= 1
        envelope = max(envelope, right[i] / total[i])
        area += envelope * (right[i] - (right[i - 1] if i else 0))
    return (sampled + envelope * waiting) / len(recall_points) if len(recall_points) else area / objects
