"""Areas and overlaps of masks, on COCO's run-length encoding."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle

from giou_rcnn.data.columns import GroundTruth
from giou_rcnn.data.run_lengths import count_pixels
from giou_rcnn.errors import UserError
from giou_rcnn.metrics.overlaps import LEAST_OVERLAP, Pairs
from giou_rcnn.metrics.ranking import Ranking


def encode_masks(masks: Sequence[Any], image_index: NDArray, truth: GroundTruth) -> tuple[list[Any], NDArray]:
    """Each mask as a compressed RLE of its image's size, and its area."""
    if truth.image_sizes is None:
        raise UserError("scoring masks needs the ground truth's image_sizes")
    sizes = truth.image_sizes.tolist()
    encoded = []
    for mask, image in zip(masks, image_index.tolist(), strict=True):
        if isinstance(mask, dict) and list(mask["size"]) != sizes[image]:
            raise UserError(
                f"a mask on image {truth.image_ids[image]!r} has height and width {list(mask['size'])}, "
                f"but the image has {sizes[image]}"
            )
        encoded.append(_compress(mask, *sizes[image]))

    pixels = count_pixels([mask["counts"] for mask in encoded])
    # pycocotools never returns from comparing masks whose runs add up differently.
    damaged = image_index[pixels.sum(axis=0) != truth.image_sizes.prod(axis=1)[image_index]]
    if len(damaged):
        raise UserError(
            f"the counts of a mask on image {truth.image_ids[damaged[0]]!r} do not fill the image"
        )
    return encoded, pixels[1].astype(np.float64)


def mask_pairs(
    truth: GroundTruth,
    crowd: NDArray[np.bool_],
    maskless: NDArray[np.bool_],
    masks: Sequence[Any],
    ranking: Ranking,
) -> Pairs:
    assert truth.masks is not None
    object_masks, _ = encode_masks(truth.masks, truth.image_index, truth)
    objects_of: list[dict[int, list[int]]] = [defaultdict(list) for _ in truth.class_names]
    for target, (category, image) in enumerate(np.c_[truth.class_index, truth.image_index].tolist()):
        objects_of[category][image].append(target)

    found = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    for objects_in, (start, end) in zip(objects_of, pairwise(ranking.class_starts), strict=True):
        detections_in = defaultdict(list)
        for detection, image in enumerate(ranking.images[start:end].tolist(), int(start)):
            if image in objects_in:
                detections_in[image].append(detection)
        for image, detections in detections_in.items():
            objects = objects_in[image]
            detected = [masks[row] for row in ranking.rows[detections].tolist()]
            iou = np.asarray(rle.iou(detected, [object_masks[i] for i in objects], crowd[objects].tolist()))
            if (bare := maskless[objects]).any():  # a detection that fits such an object's box is excused
                fit = rle.iou(rle.toBbox(detected), truth.boxes[objects][bare], crowd[objects][bare].tolist())
                iou[:, bare] = np.asarray(fit) >= LEAST_OVERLAP
            rows, columns = np.nonzero(iou >= LEAST_OVERLAP)
            found.append((np.array(detections)[rows], np.array(objects)[columns], iou[rows, columns]))

    paired, targets, overlaps = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(paired, kind="stable")
    return Pairs(paired[order], targets[order], {"segm": overlaps[order]})


def _compress(mask: Any, height: int, width: int) -> Any:
    if isinstance(mask, dict):
        return rle.frPyObjects(mask, height, width) if isinstance(mask["counts"], list) else mask
    polygons = [polygon for polygon in mask or [] if len(polygon) >= 6]
    if not polygons:
        return _compress({"size": [height, width], "counts": [height * width]}, height, width)
    parts = rle.frPyObjects(polygons, height, width)
    return parts[0] if len(parts) == 1 else rle.merge(parts)
