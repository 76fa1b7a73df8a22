"""Which detections are right and which wrong: the record behind AP, the bootstrap and the reports."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.columns import Detections, GroundTruth, check_columns
from giou_rcnn.errors import UserError
from giou_rcnn.jit import compiled
from giou_rcnn.metrics.masks import mask_pairs
from giou_rcnn.metrics.overlaps import Pairs, box_pairs
from giou_rcnn.metrics.protocols import (
    ALL_THRESHOLDS,
    Protocol,
    choose_protocol,
    detection_limit,
    within_sizes,
)
from giou_rcnn.metrics.ranking import Ranking, rank
from giou_rcnn.metrics.rotated import rotated_pairs


@dataclass(frozen=True)
class MatchRecord:
    """The outcome of every detection under one measure, for each of `SIZES` and each threshold.

    Only the `candidates` come near an object. Each other detection is a false positive in the sizes that
    it belongs to. Bit t of `hits` and `excused` stands for threshold t; with neither set, a candidate
    fares like the others.
    """

    protocol: Protocol
    limit: int | None  # of detections per image and class
    class_names: Sequence[str]
    image_count: int

    ranking: Ranking
    in_size: NDArray[np.bool_]  # (sizes, ranked)
    candidates: NDArray[np.int64]  # (candidates,): positions in the ranking, ascending
    hits: NDArray[np.uint16]  # (sizes, candidates): a true positive
    excused: NDArray[np.uint16]  # (sizes, candidates): matched to an object that does not count
    partners: NDArray[np.int64]  # (candidates,): the object that it finds at the lowest threshold, or -1
    partner_overlaps: NDArray[np.float64]  # (candidates,): with that object

    object_images: NDArray[np.int64]  # (objects,)
    object_classes: NDArray[np.int64]  # (objects,)
    object_counts: NDArray[np.bool_]  # (sizes, objects): of that size, and neither crowd nor difficult

    left_out: Mapping[str, int]  # counts of what has no part in the score


def match(
    truth: GroundTruth, detections: Detections, protocol: str | None = None, limit: int | None = None
) -> dict[str, MatchRecord]:
    """One record for each of `TABLE_TITLES` that the detections' shapes allow."""
    if not truth.labelled:
        raise UserError("the ground truth has no labels to score against")
    check_columns(truth, truth)
    check_columns(detections, truth)
    rules = choose_protocol(truth, protocol)
    if limit is None:
        limit = None if rules.voc_matching else detection_limit(truth)
    elif limit < 1:
        raise UserError(f"the detection limit must be at least 1, not {limit}")

    ranking = rank(truth, detections, limit)
    reusable = truth.crowd | (truth.difficult & (rules.voc_matching or not truth.difficult_is_ignore))
    left_out = {
        **truth.left_out,
        **detections.left_out,
        "detections_over_the_limit": len(detections) - len(ranking.rows),
    }
    # VOC knows no crowds: it takes one as a difficult object, with the ordinary overlap.
    crowd = np.zeros_like(truth.crowd) if rules.voc_matching else truth.crowd

    records = {}
    for pairs, areas, maskless in _geometries(truth, crowd, detections, ranking):
        object_counts = within_sizes(truth.areas) & ~reusable & ~maskless
        left_out["objects_without_a_mask"] = int(np.count_nonzero(maskless & ~reusable))
        in_size = within_sizes(areas).take(ranking.rows, axis=1)
        firsts = np.flatnonzero(np.diff(pairs.detections, prepend=-1))
        for table, overlaps in pairs.overlaps.items():
            hits, excused, claimed = _assign(
                rules, np.r_[firsts, len(overlaps)], pairs, overlaps, object_counts, reusable
            )
            records[table] = MatchRecord(
                protocol=rules,
                limit=limit,
                class_names=truth.class_names,
                image_count=len(truth.image_ids),
                ranking=ranking,
                in_size=in_size,
                candidates=pairs.detections[firsts],
                hits=hits,
                excused=excused,
                partners=np.where(claimed < 0, -1, pairs.objects[claimed]),
                partner_overlaps=overlaps[claimed],
                object_images=truth.image_index,
                object_classes=truth.class_index,
                object_counts=object_counts,
                left_out={what: count for what, count in left_out.items() if count},
            )
    if not records:
        raise UserError("the detections have only masks, and the ground truth has only boxes")
    return records


def _geometries(
    truth: GroundTruth, crowd: NDArray[np.bool_], detections: Detections, ranking: Ranking
) -> Iterator[tuple[Pairs, NDArray[np.float64], NDArray[np.bool_]]]:
    """Candidate pairs, the detections' areas and the objects that lack that shape, for each kind of shape."""
    if (boxes := detections.rotated_boxes) is not None:
        yield rotated_pairs(truth, crowd, boxes, ranking), boxes[:, 2] * boxes[:, 3], np.zeros_like(crowd)
    if (boxes := detections.boxes) is not None:
        yield box_pairs(truth, crowd, boxes, ranking), boxes[:, 2] * boxes[:, 3], np.zeros_like(crowd)
    if detections.masks is not None and truth.masks is not None:
        yield mask_pairs(truth, crowd, detections, ranking)


def _assign(
    rules: Protocol,
    starts: NDArray,
    pairs: Pairs,
    overlaps: NDArray,
    object_counts: NDArray,
    reusable: NDArray,
) -> tuple[NDArray[np.uint16], NDArray[np.uint16], NDArray[np.int64]]:
    """`hits`, `excused`, and the pair with each partner. Candidate i has pairs starts[i]:starts[i + 1]."""
    passed = ((1 << np.searchsorted(rules.thresholds, overlaps, side="right")) - 1).astype(np.uint16)
    preference = np.empty(len(overlaps), np.int64)
    _order_by_overlap(starts, overlaps, not rules.voc_matching, preference)
    # Under VOC a detection gets no second choice when its closest object is taken.
    ends = starts[:-1] + 1 if rules.voc_matching else starts[1:]
    objects, passed = pairs.objects[preference], passed[preference]
    outcomes = np.zeros((2, len(object_counts), len(ends)), np.uint16)
    claimed = np.full((len(object_counts), len(ends)), -1)
    for counts, *own in zip(object_counts, *outcomes, claimed, strict=True):
        _claim(starts, ends, objects, passed, counts, reusable, np.zeros(len(counts), np.uint16), *own)
    return outcomes[0], outcomes[1], np.where(claimed[0] < 0, -1, preference[claimed[0]])


@compiled
def _order_by_overlap(starts: NDArray, overlaps: NDArray, last_wins_ties: bool, order: NDArray) -> None:
    """Insertion sort of each candidate's few pairs, by falling overlap."""
    for candidate in range(len(starts) - 1):
        for pair in range(starts[candidate], starts[candidate + 1]):
            slot = pair
            while slot > starts[candidate]:
                rival = overlaps[order[slot - 1]]
                if rival > overlaps[pair] or (rival == overlaps[pair] and not last_wins_ties):
                    break
                order[slot] = order[slot - 1]
                slot -= 1
            order[slot] = pair


@compiled
def _claim(
    starts: NDArray,
    ends: NDArray,
    objects: NDArray,
    passed: NDArray,
    counts: NDArray,
    reusable: NDArray,
    taken: NDArray,
    hits: NDArray,
    excused: NDArray,
    claimed: NDArray,
) -> None:
    """Greedy matching at all thresholds at once, one bit each. Objects that count are tried first."""
    for candidate in range(len(ends)):
        unmatched = ALL_THRESHOLDS
        for pair in range(starts[candidate], ends[candidate]):
            target = objects[pair]
            if counts[target]:
                won = passed[pair] & unmatched & ~taken[target]
                taken[target] |= won
                unmatched &= ~won
                hits[candidate] |= won
                if won & 1:
                    claimed[candidate] = pair
        for pair in range(starts[candidate], ends[candidate]):
            target = objects[pair]
            if not counts[target]:
                won = passed[pair] & unmatched & ~taken[target]
                if not reusable[target]:
                    taken[target] |= won
                unmatched &= ~won
                excused[candidate] |= won
