"""Objects and detections, as the columns that the metrics take."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.masks import outer_points
from giou_rcnn.data.rotation import as_rotated, rectangle_around
from giou_rcnn.errors import UserError

Id = int | str


@dataclass(frozen=True)
class GroundTruth:
    """What scoring needs to know of images and their objects. A `Dataset` adds the files."""

    class_names: Sequence[str]
    image_ids: Sequence[Id]

    image_index: NDArray[np.int64]  # (objects,)
    class_index: NDArray[np.int64]  # (objects,)
    boxes: NDArray[np.float64]  # (objects, 4): x, y, width, height
    areas: NDArray[np.float64]  # (objects,): decides small, medium or large
    crowd: NDArray[np.bool_]  # (objects,): a COCO crowd region
    difficult: NDArray[np.bool_]  # (objects,): VOC's flag, or `ignore` in a COCO file

    masks: Sequence[Any] | None = None  # per object: COCO polygons, an RLE or None; None if no object has one
    image_sizes: NDArray[np.int64] | None = None  # (images, 2): height, width; masks need it
    _: KW_ONLY
    protocol: str = "coco"  # the rules that it is scored by, unless others are named
    labelled: bool = True  # False for a test set whose labels are withheld
    difficult_is_ignore: bool = False  # it came from COCO's `ignore`, which pycocotools does not read
    left_out: Mapping[str, int] = field(default_factory=dict)  # counts of what the reader had to drop
    rotated_boxes: NDArray[np.float64] | None = None  # as in rotation.py; `boxes` are around them

    @cached_property
    def rectangles(self) -> NDArray[np.float64]:
        """Every object as a rotated box: the smallest around its mask, or else the one that was labelled."""
        boxes = as_rotated(self.boxes) if self.rotated_boxes is None else self.rotated_boxes.copy()
        for row, mask in enumerate(self.masks or ()):
            if mask and len(points := outer_points(mask)):
                boxes[row] = rectangle_around(points)
        return boxes


@dataclass(frozen=True)
class Detections:
    """A detector's output. The indices point into the ground truth's `image_ids` and `class_names`."""

    image_index: NDArray[np.int64]  # (detections,)
    class_index: NDArray[np.int64]  # (detections,)
    scores: NDArray[np.float64]  # (detections,)
    boxes: NDArray[np.float64] | None  # (detections, 4): x, y, width, height; None if there are only masks
    masks: Sequence[Any] | None = None  # per detection: COCO polygons or an RLE
    left_out: Mapping[str, int] = field(default_factory=dict)
    rotated_boxes: NDArray[np.float64] | None = None  # (detections, 5), as in rotation.py

    def __len__(self) -> int:
        return len(self.scores)


def check_columns(columns: GroundTruth | Detections, truth: GroundTruth) -> None:
    """Refuse what would give a wrong score, or send the compiled loops outside their arrays."""
    count = len(columns.image_index)
    if isinstance(columns, Detections):
        noun, names = "detection", ["scores"]
    else:
        noun, names = "object", ["areas", "crowd", "difficult"]
    for name in ["image_index", "class_index", "boxes", "rotated_boxes", *names]:
        column = getattr(columns, name)
        shape = {"boxes": (count, 4), "rotated_boxes": (count, 5)}.get(name, (count,))
        if column is not None and column.shape != shape:
            raise UserError(f"the {noun}s' {name} have shape {column.shape}, not {shape}")
    if columns.masks is not None and len(columns.masks) != count:
        raise UserError(f"there are {len(columns.masks)} masks for {count} {noun}s")

    def require(good: NDArray[np.bool_], fault: str) -> None:
        if not good.all():
            bad = np.flatnonzero(~good.reshape(count, -1).all(axis=1))
            image = truth.image_ids[columns.image_index[bad[0]]]
            raise UserError(f"{len(bad)} of {count} {noun}s have {fault}; the first is on image {image!r}")

    if count and not 0 <= columns.image_index.min() <= columns.image_index.max() < len(truth.image_ids):
        raise UserError(f"the {noun}s' image_index must lie in 0..{len(truth.image_ids) - 1}")
    classes = len(truth.class_names)
    require((columns.class_index >= 0) & (columns.class_index < classes), f"a class outside 0..{classes - 1}")
    if isinstance(columns, Detections):
        require(np.isfinite(columns.scores), "a score that is NaN or infinite")
    for boxes in columns.rotated_boxes, columns.boxes:
        if boxes is not None:
            require(np.isfinite(boxes), "a coordinate that is NaN or infinite")
            require((boxes[:, 2] >= 0) & (boxes[:, 3] >= 0), "a negative width or height")


def has_turned_boxes(truth: GroundTruth) -> bool:
    """A format for rotated boxes may hold only upright ones."""
    return truth.rotated_boxes is not None and bool((truth.rotated_boxes[:, 4].round(3) % 90).any())
