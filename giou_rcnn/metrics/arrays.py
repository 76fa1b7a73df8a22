"""Scoring of per-image arrays, in the layout of torchvision's detectors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from giou_rcnn.data.columns import Detections, GroundTruth
from giou_rcnn.errors import UserError
from giou_rcnn.metrics.summary import Results, evaluate

Images = Sequence[Mapping[str, ArrayLike]]


def evaluate_arrays(
    targets: Images,
    predictions: Images,
    class_names: Sequence[str] | None = None,
    protocol: str = "coco",
    limit: int | None = None,
) -> Results:
    """AP under IoU and GIoU for arrays as `from_arrays` takes them."""
    return evaluate(*from_arrays(targets, predictions, class_names), protocol, limit)


def from_arrays(
    targets: Images, predictions: Images, class_names: Sequence[str] | None = None
) -> tuple[GroundTruth, Detections]:
    """Columns from one mapping per image, of arrays, lists or CPU tensors.

    Both have `boxes` (n, 4) as x1, y1, x2, y2, and `labels`, which index `class_names`; without names, any
    integers serve. Predictions have `scores`. Targets may have `area`, `iscrowd` and `difficult`.
    """
    if len(targets) != len(predictions):
        raise UserError(f"there are targets for {len(targets)} images and predictions for {len(predictions)}")
    object_images, object_boxes = _boxes(targets, "targets")
    images, boxes = _boxes(predictions, "predictions")
    labels = np.r_[_column(targets, "targets", "labels"), _column(predictions, "predictions", "labels")]
    if (labels % 1 != 0).any():
        raise UserError("labels must be whole numbers")
    classes = labels.astype(np.int64)
    if class_names is None:
        present, classes = np.unique(classes, return_inverse=True)
        class_names = [str(label) for label in present]

    areas = _column(targets, "targets", "area", default=np.nan)
    truth = GroundTruth(
        class_names=class_names,
        image_ids=range(len(targets)),
        image_index=object_images,
        class_index=classes[: len(object_images)],
        boxes=object_boxes,
        areas=np.where(np.isnan(areas), object_boxes[:, 2] * object_boxes[:, 3], areas),
        crowd=_column(targets, "targets", "iscrowd", default=0) != 0,
        difficult=_column(targets, "targets", "difficult", default=0) != 0,
    )
    scores = _column(predictions, "predictions", "scores")
    return truth, Detections(images, classes[len(object_images) :], scores, boxes)


def corners_to_boxes(corners: NDArray[Any]) -> NDArray[np.float64]:
    """x1, y1, x2, y2 to x, y, width, height. In float64, where float32 corners lose nothing."""
    boxes = corners.astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes


def _boxes(images: Images, role: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    corners = _column(images, role, "boxes", each=(4,))
    counts = np.array([len(np.asarray(image["boxes"])) for image in images], np.int64)
    return np.repeat(np.arange(len(images)), counts), corners_to_boxes(corners)


def _column(
    images: Images, role: str, key: str, default: float | None = None, each: tuple[int, ...] = ()
) -> NDArray[np.float64]:
    parts = [np.empty((0, *each))]
    for index, image in enumerate(images):
        if key not in image and default is None:
            raise UserError(f"{role}[{index}] has no {key!r}")
        shape = (len(np.asarray(image["boxes"])), *each)
        values = np.asarray(image[key]) if key in image else np.full(shape, default)
        if values.shape != shape and (values.size or shape[0]):
            raise UserError(f"{role}[{index}][{key!r}] has shape {values.shape}, not {shape}")
        parts.append(values.reshape(shape))
    return np.concatenate(parts)
