"""Turn raw labels into a data set: mend what is certain, drop what is unusable, refuse the rest."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data import masks
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.image_checks import check_image_list, with_checked_files
from giou_rcnn.data.locate import find_images
from giou_rcnn.data.messages import tally
from giou_rcnn.data.raw_labels import RawLabels
from giou_rcnn.errors import UserError

_SLACK = 2  # pixels by which rounding alone may carry a box over the border


def checked(raw: RawLabels, images: Path | None, check_images: bool) -> Dataset:
    check_image_list(raw.dataset)
    if check_images:
        raw = replace(raw, dataset=with_checked_files(raw.dataset, find_images(raw, images)))
    with np.errstate(invalid="ignore", over="ignore"):  # NaN and infinite boxes are among what is sought
        return _ObjectChecks(raw).run()


class _ObjectChecks:
    def __init__(self, raw: RawLabels) -> None:
        self.dataset = dataset = raw.dataset
        self.raw, self.name = raw, raw.name_object
        self.problems = list(dataset.problems)
        self.boxes = dataset.boxes.copy()
        self.keep = dataset.image_index >= 0
        sizes = dataset.image_sizes[dataset.image_index, ::-1]
        self.frames = np.where((sizes > 0) & self.keep[:, None], sizes, np.inf)  # per object: width, height
        self.texts = list(raw.segmentations or ())
        self.kinds = np.full(len(self.boxes), masks.NO_MASK, dtype=np.int8)

    def run(self) -> Dataset:
        dataset = self.dataset
        orphans = tally("objects dropped, as their image is not listed", ~self.keep, self.name)
        if orphans and not self.keep.any():
            raise UserError(f"{dataset.source}: no image_id matches an image; {orphans[0]}.")
        self.problems += orphans
        self._clean_masks()
        self._refuse_normalised_boxes()
        self._refuse_corner_boxes()
        self._take_absent_boxes_from_masks()
        self._drop_unusable_boxes()
        areas = self._areas()

        rows = np.flatnonzero(self.keep)
        rows = rows[np.argsort(dataset.image_index[rows], kind="stable")]
        packed = None
        if self.kinds[rows].any():
            packed = masks.PackedMasks([self.texts[row] for row in rows.tolist()], self.kinds[rows])
            self._note("objects without a mask, though others have one", self.kinds == masks.NO_MASK)
        return replace(
            dataset,
            image_index=dataset.image_index[rows],
            class_index=dataset.class_index[rows],
            boxes=self.boxes[rows],
            areas=areas[rows],
            crowd=dataset.crowd[rows],
            difficult=dataset.difficult[rows],
            masks=packed,
            problems=self.problems,
        )

    def _note(self, what: str, flags: NDArray[np.bool_]) -> None:
        self.problems += tally(what, flags & self.keep, self.name)

    def _refuse(self, cause: str, flags: NDArray[np.bool_]) -> None:
        for row in np.flatnonzero(flags & self.keep)[:1]:
            numbers = ", ".join(f"{value:g}" for value in self._stated_boxes()[row])
            raise UserError(
                f"{self.dataset.source}: {cause}. The first is {self.name(row)}, "
                f"with x, y, width, height = {numbers}."
            )

    def _stated_boxes(self) -> NDArray[np.float64]:
        """The boxes without the pixel that VOC's inclusive corners add, which would hide a flat one."""
        return self.boxes + np.array([1, 1, -1, -1]) if self.raw.inclusive_corners else self.boxes

    def _mask(self, row: int) -> object:
        return msgspec.json.decode(self.texts[row])

    def _clean_masks(self) -> None:
        damaged = np.zeros_like(self.keep)
        for row, text in enumerate(self.texts):
            self.texts[row], self.kinds[row], damaged[row] = masks.clean_mask(text)
        self._note("masks dropped, wholly or in part, as invalid polygons or RLE", damaged)
        for row in np.flatnonzero((self.kinds == masks.RLE) & np.isfinite(self.frames).all(axis=1)).tolist():
            height, width = msgspec.json.decode(self.texts[row])["size"]
            if [width, height] != self.frames[row].tolist():
                raise UserError(
                    f"{self.dataset.source}: {self.name(row)} has a mask of {width}x{height} on an image of "
                    "{:.0f}x{:.0f}. An RLE's size is [height, width].".format(*self.frames[row])
                )

    def _refuse_normalised_boxes(self) -> None:
        # Judged by image, so that a file merged from two sources is caught too.
        boxes, owner = self._stated_boxes(), self.dataset.image_index
        sized = self.keep & (boxes[:, 2:] > 0).all(axis=1)
        within_unit = (np.abs(boxes) <= 1.01).all(axis=1)
        has_pixel_boxes = np.isin(owner, owner[sized & ~within_unit])
        self._refuse(
            "boxes look normalised to 0..1; multiply them by the image's width and height",
            sized & within_unit & ~has_pixel_boxes & (boxes[:, 2:] < 1).any(axis=1),
        )

    def _refuse_corner_boxes(self) -> None:
        """Nearly all boxes fit as corners, and many leave the image or contradict their area as sizes."""
        rows = self.keep & np.isfinite(self.boxes).all(axis=1)
        if not self.raw.states_sizes or not rows.any():
            return
        start, end = self.boxes[:, :2], self.boxes[:, 2:]
        fits_as_corners = ((end >= start) & (end <= self.frames + _SLACK)).all(axis=1)
        if fits_as_corners[rows].mean() < 0.98:
            return
        area_of_corners, areas = (end - start).prod(axis=1), self.dataset.areas
        area_tells = np.isclose(areas, area_of_corners, rtol=1e-4) & (areas < 0.9 * end.prod(axis=1))
        # One box over the border, or one chance agreement, is too little to go on.
        for evidence, share in ((self._crosses_border(), 0.1), (area_tells, 0.5)):
            if evidence[rows].sum() >= max(2, share * rows.sum()):
                self._refuse("boxes look like [x1, y1, x2, y2], not COCO's [x, y, width, height]", evidence)

    def _crosses_border(self) -> NDArray[np.bool_]:
        start, size = self.boxes[:, :2], self.boxes[:, 2:]
        return ((start < -_SLACK) | (start + size > self.frames + _SLACK)).any(axis=1)

    def _take_absent_boxes_from_masks(self) -> None:
        absent = np.isnan(self.boxes).any(axis=1) | ~self.boxes.any(axis=1)
        absent &= self.kinds != masks.NO_MASK
        for row in np.flatnonzero(absent).tolist():
            self.boxes[row] = masks.mask_box(self._mask(row))
        self._note("absent boxes taken from their masks", absent)

    def _drop_unusable_boxes(self) -> None:
        start, size = self.boxes[:, :2], self.boxes[:, 2:]
        faults = {
            "absent or not finite": ~np.isfinite(self.boxes).all(axis=1),
            "of zero or negative width or height": (self._stated_boxes()[:, 2:] <= 0).any(axis=1),
            "wholly outside their image": ((start >= self.frames) | (start + size <= 0)).any(axis=1),
        }
        total = self.keep.sum()
        for fault, flags in faults.items():
            if (flags & self.keep).sum() > total / 2:
                self._refuse(f"most boxes are {fault}, so their format is in doubt", flags)
            self._note(f"boxes dropped, being {fault}", flags)
            self.keep &= ~flags
        self._note("boxes kept, though they cross the image's border", self._crosses_border())

    def _areas(self) -> NDArray[np.float64]:
        stated = self.dataset.areas
        width, height = self.boxes[:, 2], self.boxes[:, 3]
        # The margin is wide so that no honest area, COCO's own included, is touched.
        too_large = (stated > 2 * (width + 1) * (height + 1)) & ~self.dataset.crowd
        impossible = (stated <= 0) | too_large
        self._note("areas recomputed, being zero or far larger than their box", impossible)
        recompute = (impossible | np.isnan(stated)) & self.keep
        areas = np.where(recompute, width * height, stated)
        for row in np.flatnonzero(recompute & (self.kinds != masks.NO_MASK)).tolist():
            areas[row] = masks.mask_area(self._mask(row)) or areas[row]
        return areas
