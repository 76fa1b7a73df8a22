"""Why each wrong detection is wrong, and what each kind of error costs, after TIDE (Bolya et al., 2020)."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.columns import Detections, GroundTruth
from giou_rcnn.metrics.ap import ap_of_ranking
from giou_rcnn.metrics.matching import MatchRecord
from giou_rcnn.metrics.overlaps import LEAST_OVERLAP, box_pairs
from giou_rcnn.metrics.ranking import group_by_class
from giou_rcnn.metrics.rotated import rotated_pairs

_BACKGROUND_OVERLAP = 0.1


class Kind(IntEnum):
    RIGHT, EXCUSED, CLASS, LOCATION, BOTH, DUPLICATE, BACKGROUND = range(7)


@dataclass(frozen=True)
class Outcomes:
    """At an overlap of 0.5. Detections are in the order of the record's ranking."""

    classes: NDArray[np.int64]
    scores: NDArray[np.float64]
    kinds: NDArray[np.int8]
    targets: NDArray[np.int64]  # the object that it found, or that it failed on, or -1
    found_at: NDArray[np.float64]  # (objects,): the score of its right detection, or minus infinity
    counted: NDArray[np.bool_]  # (objects,)


def outcomes_of(truth: GroundTruth, detections: Detections, record: MatchRecord) -> Outcomes:
    rows, counted = record.ranking.rows, record.object_counts[0]
    classes, scores = detections.class_index[rows], detections.scores[rows]
    kinds, targets = np.full(len(rows), Kind.BACKGROUND, np.int8), np.full(len(rows), -1)

    near, objects, overlaps = _neighbours(truth, detections, record)
    same_class = classes[near] == truth.class_index[objects]
    closest_own = np.zeros(len(rows))
    np.maximum.at(closest_own, near[same_class], overlaps[same_class])
    fits = overlaps >= record.protocol.thresholds[0]
    tests = {  # a later one prevails, and within each the closest object does
        Kind.BOTH: overlaps > _BACKGROUND_OVERLAP,
        Kind.DUPLICATE: same_class & fits,
        Kind.CLASS: ~same_class & fits,
        Kind.LOCATION: same_class & (closest_own[near] <= LEAST_OVERLAP),
    }
    for kind, passes in tests.items():
        chosen, firsts = np.unique(near[passes], return_index=True)
        kinds[chosen], targets[chosen] = kind, objects[passes][firsts]

    kinds[record.candidates[record.excused[0] & 1 > 0]] = Kind.EXCUSED
    right, partners = record.candidates[record.partners >= 0], record.partners[record.partners >= 0]
    kinds[right], targets[right] = Kind.RIGHT, partners
    found_at = np.full(len(counted), -np.inf)
    found_at[partners] = scores[right]
    return Outcomes(classes, scores, kinds, targets, found_at, counted)


def _neighbours(
    truth: GroundTruth, detections: Detections, record: MatchRecord
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
    """Pairs of a ranked detection and an object of any class, the closest first."""
    classless = replace(truth, class_names=[""], class_index=np.zeros_like(truth.class_index))
    ranking = replace(record.ranking, class_starts=record.ranking.class_starts[[0, -1]])
    is_rotated = detections.rotated_boxes is not None
    boxes = detections.rotated_boxes if is_rotated else detections.boxes
    assert boxes is not None
    pairs = (rotated_pairs if is_rotated else box_pairs)(
        classless, np.zeros_like(truth.crowd), boxes, ranking, _BACKGROUND_OVERLAP
    )
    overlaps = pairs.overlaps["rbox" if is_rotated else "bbox"]
    order = np.argsort(-overlaps, kind="stable")
    order = order[record.object_counts[0][pairs.objects[order]]]
    return pairs.detections[order], pairs.objects[order], overlaps[order]


def ap_lost(outcomes: Outcomes, record: MatchRecord) -> dict[str, float]:
    """How much AP50 would rise if one kind of error were mended and the others stayed."""
    kinds, targets, classes = outcomes.kinds, outcomes.targets, outcomes.classes
    by_score = np.argsort(-outcomes.scores, kind="stable")
    unfound = outcomes.counted & (outcomes.found_at == -np.inf)
    # Of the detections that fail on an unfound object, only the best can be mended into a right one.
    claimants = by_score[np.isin(kinds[by_score], (Kind.CLASS, Kind.LOCATION))]
    claimants = claimants[unfound[targets[claimants]]]
    rescuers = claimants[np.unique(targets[claimants], return_index=True)[1]]
    missed = unfound.copy()
    missed[targets[rescuers]] = False

    def ap(mended: Kind, objects: NDArray[np.bool_]) -> float:
        rescued = rescuers[kinds[rescuers] == mended]
        is_right, own_classes = kinds == Kind.RIGHT, classes.copy()
        is_right[rescued], own_classes[rescued] = True, record.object_classes[targets[rescued]]
        kept = by_score[(is_right | ((kinds != Kind.EXCUSED) & (kinds != mended)))[by_score]]
        order, starts = group_by_class(own_classes[kept], len(record.class_names))
        rankings = np.split(is_right[kept[order]], starts[1:-1])
        counts = np.bincount(record.object_classes[objects], minlength=len(rankings))
        per_class = [
            ap_of_ranking(rankings[index], int(counts[index]), record.protocol) if counts[index] else 0
            for index in np.unique(record.object_classes[outcomes.counted])
            if counts[index] or len(rankings[index])
        ]
        return sum(per_class) / max(len(per_class), 1)

    # Excused detections never count, so mending them changes nothing.
    now = ap(Kind.EXCUSED, outcomes.counted)
    mended = {kind.name.lower(): ap(kind, outcomes.counted) for kind in Kind if kind > Kind.EXCUSED}
    mended["miss"] = (
        ap(Kind.EXCUSED, outcomes.counted & ~missed) if (outcomes.counted & ~missed).any() else 100
    )
    return {name: max(value - now, 0.0) for name, value in mended.items()}
