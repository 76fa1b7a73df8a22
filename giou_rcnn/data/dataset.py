"""The checked data set that training and evaluation share."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, count
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.columns import GroundTruth, Id
from giou_rcnn.data.ids import class_key
from giou_rcnn.data.masks import POLYGONS, RLE, PackedMasks, kind_of
from giou_rcnn.data.messages import first_few
from giou_rcnn.data.pixel_range import PixelRange
from giou_rcnn.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Dataset(GroundTruth):
    """Images and their objects, as columns. Objects are grouped by image, in the file's order within one.

    Boxes are COCO's continuous (x, y, width, height). VOC's inclusive, 1-based corners become
    (xmin - 1, ymin - 1, xmax - xmin + 1, ymax - ymin + 1), which has the same overlaps. The readers name
    in `problems` what they mend or drop. They clip no box.
    """

    source: Path
    format: str  # as `check` shows it
    category_ids: list[Id]  # what the file calls each class; a detections file uses these
    image_files: list[str]  # paths that open, once the images have been looked for
    image_sizes: NDArray[np.int64] = field()  # always there, but 0 if neither stated nor measured
    # Of each class that was renamed, merged or dropped: its id, its name, and its index now or None.
    former_classes: Sequence[tuple[Id, str, int | None]] = ()
    class_choice: str = ""  # the --classes that has been applied
    stated_boxes: NDArray[np.float64] | None = None  # where `boxes` are not simply what the file says
    degenerate: NDArray[np.bool_] | None = None  # (objects,): without area, or outside the image
    value_span: PixelRange | None = None  # the least and the greatest value in images that are not 8-bit
    pixel_range: PixelRange | None = None  # the values of those that become black and white
    problems: list[str] = field(default_factory=list)  # what was dropped or mended, counted and named

    @cached_property
    def trainable(self) -> NDArray[np.bool_]:
        """Per object, whether to learn from it. VOC's difficult objects are learnt, as is standard."""
        ignored = self.crowd | (self.difficult & self.difficult_is_ignore)
        return ~ignored if self.degenerate is None else ~(ignored | self.degenerate)

    @cached_property
    def mask_kinds(self) -> NDArray[np.int8]:
        """Per object: NO_MASK, POLYGONS or RLE."""
        if isinstance(self.masks, PackedMasks):
            return self.masks.kinds
        return np.array([kind_of(mask) for mask in self.masks or [None] * len(self.boxes)], np.int8)

    @cached_property
    def mask_format(self) -> Literal["polygon", "bitmask"] | None:
        """Detectron2's INPUT.MASK_FORMAT for the trainable objects. "bitmask" takes polygons too."""
        kinds = self.mask_kinds[self.trainable]
        return "bitmask" if RLE in kinds else "polygon" if POLYGONS in kinds else None

    @property
    def image_folder(self) -> str:
        """The folder that holds all the images, once they have been found."""
        return os.path.commonpath({file.rpartition("/")[0] or "/" for file in self.image_files})

    def object_slice(self, image: int) -> slice:
        """The rows of the object columns that belong to the image at this index."""
        start, stop = np.searchsorted(self.image_index, (image, image + 1))
        return slice(int(start), int(stop))

    def with_objects(self, rows: NDArray[np.bool_]) -> Self:
        names = (
            "image_index",
            "class_index",
            "boxes",
            "areas",
            "crowd",
            "difficult",
            "rotated_boxes",
            "stated_boxes",
            "degenerate",
        )
        columns: Any = {name: column[rows] for name in names if (column := getattr(self, name)) is not None}
        if self.masks is not None:
            texts = [msgspec.json.encode(self.masks[row]) for row in np.flatnonzero(rows).tolist()]
            columns["masks"] = PackedMasks(texts, kinds) if (kinds := self.mask_kinds[rows]).any() else None
        return replace(self, **columns)

    def with_images(self, kept: NDArray[np.bool_]) -> Self:
        fewer = self.with_objects(kept[self.image_index])
        return replace(
            fewer,
            image_ids=list(compress(self.image_ids, kept)),
            image_files=list(compress(self.image_files, kept)),
            image_sizes=self.image_sizes[kept],
            image_index=(kept.cumsum() - 1)[fewer.image_index],
        )

    def with_classes(self, names: Sequence[str]) -> "Dataset":
        """The same objects, with classes numbered as in `names`, such as a model's."""
        position = {name: index for index, name in enumerate(names)}
        spelt = {class_key(name): name for name in names}
        own = [name if name in position else spelt.get(class_key(name), name) for name in self.class_names]
        used = [own[index] for index in np.unique(self.class_index)]
        if unknown := [repr(name) for name in used if name not in position]:
            raise UserError(
                f"{self.source}: has objects of {first_few(unknown)}, which the model's classes lack "
                f"({first_few(list(map(repr, names)), 20)}). Classes are matched by name: "
                "correct the spelling, or train on data that lists them."
            )
        own_ids = dict(zip(own, self.category_ids, strict=True))
        known_ids = [*self.category_ids, *(own_id for own_id, _, _ in self.former_classes)]
        highest = max((int(each) for each in known_ids if str(each).isdecimal()), default=0)
        fresh_ids = count(highest + 1)
        renumbered = np.array([position.get(name, -1) for name in own], dtype=np.int64)
        return replace(
            self,
            class_names=list(names),
            category_ids=[own_ids[name] if name in own_ids else next(fresh_ids) for name in names],
            class_index=renumbered[self.class_index],
            former_classes=[
                (own_id, name, None if index is None or renumbered[index] < 0 else int(renumbered[index]))
                for own_id, name, index in self.former_classes
            ],
        )
