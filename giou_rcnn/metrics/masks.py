"""Areas and overlaps of masks, on COCO's run-length encoding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle

from giou_rcnn.data.columns import Detections, GroundTruth
from giou_rcnn.data.run_lengths import Runs
from giou_rcnn.errors import UserError
from giou_rcnn.metrics.overlaps import LEAST_OVERLAP, Pairs, box_pairs
from giou_rcnn.metrics.ranking import Ranking


def encode_masks(masks: Sequence[Any], image_index: NDArray, truth: GroundTruth) -> Runs:
    if truth.image_sizes is None:
        raise UserError("scoring masks needs the ground truth's image_sizes")
    sizes, counts = list(map(tuple, truth.image_sizes.tolist())), []
    for mask, image in zip(masks, image_index.tolist(), strict=True):
        is_rle = isinstance(mask, dict)
        if is_rle and tuple(mask["size"]) != sizes[image]:
            raise UserError(
                f"a mask on image {truth.image_ids[image]!r} has height and width {list(mask['size'])}, "
                f"but the image has {list(sizes[image])}"
            )
        is_ready = is_rle and isinstance(mask["counts"], str)
        counts.append((mask if is_ready else _compress(mask, *sizes[image]))["counts"])

    runs = Runs(counts)
    for image in image_index[runs.pixels != truth.image_sizes.prod(axis=1)[image_index]][:1]:
        raise UserError(f"the counts of a mask on image {truth.image_ids[image]!r} do not fill the image")
    return runs


def mask_pairs(
    truth: GroundTruth, crowd: NDArray[np.bool_], detections: Detections, ranking: Ranking
) -> tuple[Pairs, NDArray[np.float64], NDArray[np.bool_]]:
    """The pairs, the detections' areas, and which objects have no mask."""
    assert truth.masks is not None and detections.masks is not None
    object_masks = list(truth.masks)
    maskless = np.array([not mask for mask in object_masks], bool)
    found, labelled = (
        encode_masks(detections.masks, detections.image_index, truth),
        encode_masks(object_masks, truth.image_index, truth),
    )
    # Masks can meet only if their stretches of pixel numbers do, and those are boxes of one row.
    near = box_pairs(replace(truth, boxes=_stretches(labelled)), crowd, _stretches(found), ranking, 1e-300)
    rows, objects = ranking.rows[near.detections], near.objects
    shared, own = found.shared(rows, labelled, objects), found.areas[rows]
    iou = shared / np.where(crowd[objects], own, own + labelled.areas[objects] - shared).clip(min=1)
    parts = [(near.detections, objects, iou)]
    if maskless.any():  # a detection that fits such an object's box is excused
        assert truth.image_sizes is not None
        sizes = truth.image_sizes[detections.image_index].tolist()
        boxes = [
            rle.toBbox(_compress(mask, *size)) for mask, size in zip(detections.masks, sizes, strict=True)
        ]
        fitting = box_pairs(truth, crowd, np.reshape(boxes, (-1, 4)), ranking)
        parts.append((fitting.detections, fitting.objects, 1.0 * maskless[fitting.objects]))

    paired, objects, iou = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort((objects, paired))
    order = order[iou[order] >= LEAST_OVERLAP]
    return (
        Pairs(paired[order], objects[order], {"segm": iou[order]}),
        found.areas.astype(np.float64),
        maskless,
    )


def _stretches(runs: Runs) -> NDArray[np.float64]:
    ones = np.ones(len(runs.first))
    return np.column_stack([runs.first, 0 * ones, runs.end - runs.first, ones])


def _compress(mask: Any, height: int, width: int) -> Any:
    if isinstance(mask, dict):
        return rle.frPyObjects(mask, height, width) if isinstance(mask["counts"], list) else mask
    polygons = [polygon for polygon in mask or [] if len(polygon) >= 6]
    if not polygons:
        return _compress({"size": [height, width], "counts": [height * width]}, height, width)
    parts = rle.frPyObjects(polygons, height, width)
    return parts[0] if len(parts) == 1 else rle.merge(parts)
