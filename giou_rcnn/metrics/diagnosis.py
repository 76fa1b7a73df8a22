"""What a detector gets wrong, and at which score to cut. A report shows it, and results.json holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.columns import Detections, GroundTruth
from giou_rcnn.data.masks import mask_box
from giou_rcnn.data.rotation import as_rotated
from giou_rcnn.metrics.errors import Kind, Outcomes, ap_lost, outcomes_of
from giou_rcnn.metrics.matching import MatchRecord, match
from giou_rcnn.metrics.tables import main_table
from giou_rcnn.metrics.thresholds import BACKGROUND, best_place, confusion, counts_by_class, thresholds_for

Diagnosis = dict[str, Any]

_WORST_IMAGES, _UNLABELLED = 8, 12
_TIGHT = 0.75  # with few errors, images with a looser box than this are among the worst
_MOST_BOXES = 300  # of each sort in one image
_CLASS_CURVE_STEP = 4  # a class's curves have every fourth threshold


def diagnose(
    truth: GroundTruth,
    detections: Detections,
    records: Mapping[str, MatchRecord],
    least_score: float | None = None,
) -> Diagnosis | None:
    """Of the boxes, at an overlap of 0.5. None if there are no objects. `records` are what `match` gave."""
    table = main_table(records)
    record = records[table]
    if not record.object_counts[0].any():
        return None
    if detections.boxes is None:
        boxes = np.reshape(
            [mask_box(mask) if mask else np.zeros(4) for mask in detections.masks or ()], (-1, 4)
        )
        boxed = replace(detections, boxes=boxes, masks=None)
        return diagnose(truth, boxed, match(truth, boxed, record.protocol.name, record.limit), least_score)

    outcomes = outcomes_of(truth, detections, record)
    thresholds = thresholds_for(outcomes.scores, least_score)
    counts = counts_by_class(outcomes, record, thresholds)
    overall, by_class = counts.overall(), counts.curves()
    best = best_place(overall["f1"])
    place = len(thresholds) // 2 if best is None else best

    def described(curves: Mapping[str, NDArray[np.float64]], step: int) -> Diagnosis:
        own_best = best_place(curves["f1"])
        return {
            "best_threshold": None if own_best is None else float(thresholds[own_best]),
            **{name: float(curve[place]) for name, curve in curves.items()},
            "curves": {"threshold": thresholds[::step].tolist()}
            | {name: curve[::step].round(2).tolist() for name, curve in curves.items()},
        }

    names = dict(enumerate(truth.class_names)) | {BACKGROUND: None}
    cases = _Cases(truth, detections, record, outcomes, float(thresholds[place]))
    overlaps = record.partner_overlaps[record.partners >= 0]
    return {
        "table": table,
        "threshold": cases.threshold,
        **described(overall, 1),
        "mean_iou": 100 * float(overlaps.mean()) if len(overlaps) else None,
        "ap50_lost": ap_lost(outcomes, record),
        "classes": [
            {"name": name, "objects": int(counts.objects[index, 0])}
            | described({measure: curves[index] for measure, curves in by_class.items()}, _CLASS_CURVE_STEP)
            for index, name in enumerate(truth.class_names)
        ],
        "confusion": [
            {"labelled": names[labelled], "detected": names[detected], "count": count}
            for (labelled, detected), count in confusion(outcomes, record, cases.threshold).most_common()
        ],
        "worst_images": cases.worst_images(),
        "unlabelled": cases.unlabelled(),
    }


@dataclass(frozen=True)
class _Cases:
    """Single images and detections that are worth a look. Every box is written as a rotated one."""

    truth: GroundTruth
    detections: Detections
    record: MatchRecord
    outcomes: Outcomes
    threshold: float

    def worst_images(self) -> list[Diagnosis]:
        outcomes, images = self.outcomes, self.record.ranking.images
        kept = outcomes.scores > self.threshold
        is_missed = outcomes.counted & (outcomes.found_at <= self.threshold)
        wrong, missed = (
            np.bincount(own, minlength=self.record.image_count)
            for own in (images[kept & (outcomes.kinds > Kind.EXCUSED)], self.truth.image_index[is_missed])
        )
        record, loosest = self.record, np.full(self.record.image_count, np.inf)
        is_right = (record.partners >= 0) & kept[record.candidates]
        np.minimum.at(loosest, images[record.candidates[is_right]], record.partner_overlaps[is_right])
        worst = np.lexsort((loosest, -(wrong + missed)))[:_WORST_IMAGES]
        return [
            self._image(image, np.flatnonzero(kept & (images == image)))
            | {"wrong": int(wrong[image]), "missed": int(missed[image])}
            for image in worst[((wrong + missed > 0) | (loosest < _TIGHT))[worst]].tolist()
        ]

    def unlabelled(self) -> list[Diagnosis]:
        scores = self.outcomes.scores
        lone = np.flatnonzero((scores > self.threshold) & (self.outcomes.kinds == Kind.BACKGROUND))
        surest = lone[np.argsort(-scores[lone], kind="stable")[:_UNLABELLED]]
        return [self._image(int(self.record.ranking.images[each]), each[None]) for each in surest]

    def _image(self, image: int, ranked: NDArray[np.intp]) -> Diagnosis:
        truth, outcomes, found = self.truth, self.outcomes, self.detections
        objects = np.flatnonzero(truth.image_index == image)[:_MOST_BOXES]
        ranked = ranked[np.argsort(-outcomes.scores[ranked], kind="stable")[:_MOST_BOXES]]
        rows = self.record.ranking.rows[ranked]
        states = np.where(outcomes.found_at[objects] > self.threshold, "found", "missed")
        object_boxes, boxes = shown_boxes(truth, objects, found, rows)
        return {
            "image_id": truth.image_ids[image],
            "objects": [
                {"class": truth.class_names[truth.class_index[row]], "rbox": box}
                | {"outcome": str(state) if outcomes.counted[row] else "excused"}
                for row, box, state in zip(objects, object_boxes, states, strict=True)
            ],
            "detections": [
                {"class": truth.class_names[outcomes.classes[each]], "rbox": box}
                | {"score": float(outcomes.scores[each]), "outcome": Kind(outcomes.kinds[each]).name.lower()}
                for each, box in zip(ranked, boxes, strict=True)
            ],
        }


def shown_boxes(
    truth: GroundTruth, objects: NDArray[np.intp], detections: Detections, rows: NDArray[np.intp]
) -> tuple[list[list[float]], list[list[float]]]:
    """Those objects and detections, in the shapes that they are judged by."""
    if detections.rotated_boxes is not None:
        return truth.rectangles[objects].round(1).tolist(), detections.rotated_boxes[rows].round(1).tolist()
    assert detections.boxes is not None
    return as_rotated(truth.boxes[objects]).round(1).tolist(), as_rotated(detections.boxes[rows]).round(
        1
    ).tolist()
