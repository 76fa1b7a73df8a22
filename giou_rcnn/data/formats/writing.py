"""What the writers share. Each turns a `Sheet` for every image into files, and says what it cannot hold."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.identity import parts_of
from giou_rcnn.data.masks import NO_MASK, RLE, decode_mask, mask_box
from giou_rcnn.data.rotation import corners_of

Files = Iterator[tuple[str, bytes]]  # by path within the output folder


class Item(NamedTuple):
    class_index: int
    name: str
    box: list[float]  # x, y, width, height
    rotated: NDArray[np.float64] | None
    mask: Any
    difficult: bool

    def corners(self) -> list[float]:
        x, y, width, height = self.box
        upright = np.array([x + width / 2, y + height / 2, width, height, 0])
        return corners_of((upright if self.rotated is None else self.rotated)[None]).ravel().tolist()

    def polygons(self, size: Sequence[int]) -> list[list[float]]:
        """An RLE's outer outlines, along its pixels' edges."""
        if not isinstance(self.mask, dict):
            return self.mask or []
        import cv2

        left, top, width, height = mask_box(self.mask).astype(int).tolist()
        fine = (
            decode_mask(self.mask, *size)[top : top + height, left : left + width].repeat(2, 0).repeat(2, 1)
        )
        outlines, _ = cv2.findContours(
            np.pad(fine, 1).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
        )
        return [(each[:, 0] // 2 + (left, top)).ravel().astype(float).tolist() for each in outlines]


class Sheet(NamedTuple):
    image: str  # its path within the folder of images
    stem: str  # that path without its extension, and unlike any other's
    size: tuple[int, int]
    items: list[Item]


def image_names(dataset: Dataset) -> list[str]:
    """Paths that cannot lead out of a folder, and that differ in more than their extension or case."""
    paths = [[part for part in parts_of(file) if part.strip(". ")] for file in dataset.image_files]
    levels = zip(*(parts[:-1] for parts in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    names, taken = [], set()
    for parts, image_id in zip(paths, dataset.image_ids, strict=True):
        path = PurePosixPath(
            *(
                re.sub(r'[:*?"<>|\x00-\x1f]|^\.', "_", part)
                for part in parts[shared:] or [f"{image_id}.jpg".replace("/", "_")]
            )
        )
        stem = wanted = str(path.with_suffix(""))
        for number in itertools.count(2):
            if stem.casefold() not in taken:
                break
            stem = f"{wanted}_{number}"
        taken.add(stem.casefold())
        names.append(stem + path.suffix)
    return names


def sheets_of(dataset: Dataset, names: Sequence[str]) -> Iterator[Sheet]:
    """Without crowd regions, which only COCO can tell from objects."""
    for image, name in enumerate(names):
        rows = range(len(dataset.boxes))[dataset.object_slice(image)]
        items = [
            Item(
                int(dataset.class_index[row]),
                dataset.class_names[dataset.class_index[row]],
                dataset.boxes[row].tolist(),
                None if dataset.rotated_boxes is None else dataset.rotated_boxes[row],
                None if dataset.masks is None else dataset.masks[row],
                bool(dataset.difficult[row]),
            )
            for row in rows
            if not dataset.crowd[row]
        ]
        yield Sheet(
            name, str(PurePosixPath(name).with_suffix("")), tuple(dataset.image_sizes[image].tolist()), items
        )


def as_line(*words: str | float) -> str:
    return " ".join(word if isinstance(word, str) else f"{word:.10g}" for word in words) + "\n"


def what_is_lost(dataset: Dataset, kinds: Collection[str]) -> list[str]:
    """Lines on those of `kinds` that the data set has."""
    single, masked = ~dataset.crowd, ~dataset.crowd & (dataset.mask_kinds != NO_MASK)
    counts = {
        "crowds": ("crowd regions are left out", dataset.crowd.sum()),
        "difficult": (
            "difficult or ignored objects become ordinary ones",
            (dataset.difficult & single).sum(),
        ),
        "masks": ("masks are left out, and their boxes kept", masked.sum()),
        "holes": (
            "RLE masks become polygons, without their holes",
            (single & (dataset.mask_kinds == RLE)).sum(),
        ),
        "mask boxes": ("objects with a mask lose their own box, and take its extent", masked.sum()),
        "rotation": ("rotated boxes become polygons", single.sum() * (dataset.rotated_boxes is not None)),
        "empty classes": (
            "classes without objects are left out",
            len(dataset.class_names) - len(set(dataset.class_index[single])),
        ),
        "spaces": (
            "class names get hyphens for their spaces",
            sum(len(name.split()) > 1 for name in dataset.class_names),
        ),
    }
    return [f"{what} ({count:,})" for what, count in map(counts.__getitem__, kinds) if count]
