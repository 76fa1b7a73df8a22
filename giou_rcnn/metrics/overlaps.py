"""The pairs of a detection and an object that could match, with their IoU and GIoU.

Few pairs reach an IoU of 0.5, and GIoU <= IoU, so one short list serves every threshold and measure.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.columns import GroundTruth
from giou_rcnn.jit import compiled
from giou_rcnn.metrics.protocols import THRESHOLD_PERCENTS
from giou_rcnn.metrics.ranking import Ranking, group_by_class

LEAST_OVERLAP = THRESHOLD_PERCENTS[0] / 100


@dataclass(frozen=True)
class Pairs:
    """Ordered by detection, then by object."""

    detections: NDArray[np.int64]  # positions in the ranking
    objects: NDArray[np.int64]
    overlaps: dict[str, NDArray[np.float64]]  # under each table's measure


def box_pairs(
    truth: GroundTruth,
    crowd: NDArray[np.bool_],
    boxes: NDArray[np.float64],
    ranking: Ranking,
    least: float = LEAST_OVERLAP,
) -> Pairs:
    by_class, object_starts = group_by_class(truth.class_index, len(truth.class_names))
    first_object = np.full(len(truth.image_ids), -1)
    next_object = np.empty(len(by_class), np.int64)
    room = len(ranking.rows)  # nearly always enough, and pages that stay unused cost nothing
    while True:
        indices, measures = np.empty((2, room), np.int64), np.empty((2, room))
        count = _find_pairs(
            np.ascontiguousarray(boxes, np.float64),
            ranking.rows,
            ranking.images,
            ranking.class_starts,
            np.ascontiguousarray(truth.boxes[by_class], np.float64),
            truth.image_index[by_class],
            crowd[by_class],
            object_starts,
            first_object,
            next_object,
            indices,
            measures,
            least,
        )
        if count <= room:
            break
        room = count

    detections, objects = indices[0, :count], by_class[indices[1, :count]]
    iou, giou = measures[:, :count]
    overlaps = {"bbox": iou, "bbox_giou": np.where(crowd[objects], iou, giou)}
    if crowd.any():
        overlaps["bbox_giou_paper"] = giou
    return Pairs(detections, objects, overlaps)


@compiled
def _find_pairs(
    boxes: NDArray,
    rows: NDArray,
    images: NDArray,
    class_starts: NDArray,
    object_boxes: NDArray,
    object_images: NDArray,
    crowd: NDArray,
    object_starts: NDArray,
    first_object: NDArray,
    next_object: NDArray,
    indices: NDArray,
    measures: NDArray,
    least: float,
) -> int:
    """Fill `indices` and `measures` as far as they have room, and return the number of pairs."""
    count = 0
    for category in range(len(class_starts) - 1):
        # Chain this class's objects, image by image.
        for target in range(object_starts[category + 1] - 1, object_starts[category] - 1, -1):
            next_object[target] = first_object[object_images[target]]
            first_object[object_images[target]] = target

        for detection in range(class_starts[category], class_starts[category + 1]):
            target = first_object[images[detection]]
            while target >= 0:
                row = rows[detection]
                iou, giou = _overlap(boxes, row, object_boxes, target, crowd[target])
                if iou >= least:
                    if count < indices.shape[1]:
                        indices[0, count], indices[1, count] = detection, target
                        measures[0, count], measures[1, count] = iou, giou
                    count += 1
                target = next_object[target]

        for target in range(object_starts[category], object_starts[category + 1]):
            first_object[object_images[target]] = -1
    return count


@compiled
def _overlap(boxes: NDArray, row: int, objects: NDArray, target: int, crowd: bool) -> tuple[float, float]:
    """IoU and GIoU, or zeros for disjoint boxes. Rounds as pycocotools does, so boundary cases agree."""
    x, y, w, h = boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]
    tx, ty, tw, th = objects[target, 0], objects[target, 1], objects[target, 2], objects[target, 3]
    width = min(x + w, tx + tw) - max(x, tx)
    height = min(y + h, ty + th) - max(y, ty)
    if width <= 0 or height <= 0:
        return 0.0, 0.0
    intersection = width * height
    union = w * h if crowd else w * h + tw * th - intersection
    hull = (max(x + w, tx + tw) - min(x, tx)) * (max(y + h, ty + th) - min(y, ty))
    iou = intersection / union
    return iou, iou - max(hull - union, 0.0) / hull
