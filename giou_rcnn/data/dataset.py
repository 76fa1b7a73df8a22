"""The checked data set that training and evaluation share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Id = int | str


@dataclass(frozen=True)
class Dataset:
    """Images and their objects, as columns. Objects are grouped by image, in the file's order within one.

    Boxes are COCO's continuous (x, y, width, height). VOC's inclusive, 1-based corners become
    (xmin - 1, ymin - 1, xmax - xmin + 1, ymax - ymin + 1), which has the same overlaps.
    """

    source: Path
    format: Literal["coco", "voc"]

    class_names: list[str]
    category_ids: list[Id]  # what the file calls each class; a detections file uses these

    image_ids: list[Id]
    image_files: list[str]  # paths that open, once the images have been looked for
    image_sizes: NDArray[np.int64]  # (images, 2): height, width

    image_index: NDArray[np.int64]  # (objects,), ascending
    class_index: NDArray[np.int64]  # (objects,)
    boxes: NDArray[np.float64]  # (objects, 4)
    areas: NDArray[np.float64]  # (objects,): decides small, medium or large
    crowd: NDArray[np.bool_]  # (objects,): a COCO crowd region
    difficult: NDArray[np.bool_]  # (objects,): VOC's flag
    masks: Sequence[Any] | None = None  # per object: COCO polygons, an RLE or None; None if no object has one

    labelled: bool = True  # False for a test set whose labels are withheld
    voc_year: int | None = None
    problems: list[str] = field(default_factory=list)  # what was dropped or mended, counted and named
