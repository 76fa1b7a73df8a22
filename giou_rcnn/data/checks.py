"""Turn raw labels into a data set: mend what is certain, drop what is unusable, refuse the rest."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data import masks
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.image_checks import check_image_list, with_checked_files
from giou_rcnn.data.locate import find_images, unlisted_images
from giou_rcnn.data.messages import tally, tally_of
from giou_rcnn.data.raw_labels import RawLabels
from giou_rcnn.data.rotation import extents_of
from giou_rcnn.errors import UserError

_SLACK = 2  # pixels by which rounding alone may carry a box over the border
_MOST_MEASURED_MASKS = 50_000


def checked(raw: RawLabels, images: Path | None, check_images: bool) -> Dataset:
    check_image_list(raw.dataset)
    if raw.headers or check_images:
        paths = raw.dataset.image_files if raw.headers else find_images(raw, images)
        raw = replace(raw, dataset=with_checked_files(raw.dataset, paths, raw.headers))
        if raw.covers_folder:
            raw.dataset.problems.extend(tally_of("images left out, having no labels", unlisted_images(paths)))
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
        self.left_out = {"objects_of_unlisted_images": int(np.count_nonzero(~self.keep))}
        self._clean_masks()
        self._refuse_normalised_boxes()
        self._refuse_corner_boxes()
        self._take_absent_boxes_from_masks()
        stated = self.boxes.copy()
        self._right_backward_boxes()
        unturned_sizes = self.boxes[:, 2:].copy()
        rotated = self._turn_rotated_boxes()
        degenerate = self._find_unusable_boxes()
        areas = self._areas(unturned_sizes)
        self._compare_boxes_with_masks()
        self._note_classes_of_crowds()
        if dataset.difficult_is_ignore:
            self._note(
                "objects marked `ignore`, which are not trained on but count in COCO's AP, as in pycocotools",
                dataset.difficult & ~dataset.crowd,
            )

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
            rotated_boxes=None if rotated is None else rotated[rows],
            stated_boxes=stated[rows],
            degenerate=degenerate[rows],
            left_out={what: count for what, count in self.left_out.items() if count},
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

    def _right_backward_boxes(self) -> None:
        """A box that was dragged up or to the left."""
        sizes = self._stated_boxes()[:, 2:]
        backward = (sizes < 0) & np.isfinite(self.boxes).all(axis=1, keepdims=True)
        self._note("boxes drawn backwards, and put right", backward.any(axis=1))
        self.boxes += np.where(np.tile(backward, 2), np.hstack([sizes, -2 * sizes]), 0)

    def _find_unusable_boxes(self) -> NDArray[np.bool_]:
        """Drop what is no box at all. Return those that stay for scoring, as in the reference programs."""
        start, size = self.boxes[:, :2], self.boxes[:, 2:]
        absent = ~np.isfinite(self.boxes).all(axis=1)
        flat = (self._stated_boxes()[:, 2:] <= 0).any(axis=1) & ~absent
        outside = ((start >= self.frames) | (start + size <= 0)).any(axis=1) & ~flat & ~absent
        faults = {
            "absent or not finite": absent,
            "of zero width or height": flat,
            "wholly outside their image": outside,
        }
        for fault, flags in faults.items():
            if (flags & self.keep).sum() > self.keep.sum() / 2:
                self._refuse(f"most boxes are {fault}, so their format is in doubt", flags)
            fate = "dropped" if flags is absent else "scored but not trained on"
            self._note(f"boxes {fate}, being {fault}", flags)
        self.left_out["objects_without_a_box"] = int(np.count_nonzero(absent & self.keep))
        self.keep &= ~absent
        self._note(
            "boxes kept, though they cross the image's border", self._crosses_border() & ~flat & ~outside
        )
        return flat | outside

    def _turn_rotated_boxes(self) -> NDArray[np.float64] | None:
        """Make `boxes` the upright ones around them. A box that has a mask is already around that."""
        if self.raw.rotations is None:
            return None
        degrees = np.where(self.kinds == masks.NO_MASK, -np.nan_to_num(self.raw.rotations), 0)
        centres, sizes = self.boxes[:, :2] + self.boxes[:, 2:] / 2, self.boxes[:, 2:]
        rotated, rows = np.column_stack([centres, sizes, (degrees + 180) % 360 - 180]), degrees % 180 != 0
        self.boxes[rows] = extents_of(rotated[rows])
        return rotated

    def _compare_boxes_with_masks(self) -> None:
        masked = self.keep & (self.kinds != masks.NO_MASK) & ~self.dataset.crowd
        rows = np.flatnonzero(masked)
        if len(rows) > _MOST_MEASURED_MASKS:  # then only those whose first corner is outside their box
            corners = (
                np.array([masks.first_corner(self.texts[row]) for row in rows.tolist()])
                - self.boxes[rows, :2]
            )
            rows = rows[~((corners >= -_SLACK) & (corners <= self.boxes[rows, 2:] + _SLACK)).all(axis=1)]
        extents = np.array([masks.mask_box(self._mask(row)) for row in rows.tolist()]).reshape(-1, 4)
        boxes, misses = self.boxes[rows], np.zeros_like(masked)
        start = np.maximum(extents[:, :2], boxes[:, :2] - _SLACK)
        end = np.minimum(extents[:, :2] + extents[:, 2:], boxes[:, :2] + boxes[:, 2:] + _SLACK)
        misses[rows] = (end - start).clip(0).prod(axis=1) < extents[:, 2:].prod(axis=1) / 2
        if misses.sum() > max(1, masked.sum() / 2):
            self._refuse("most boxes miss their own masks, so one of the two is in other coordinates", misses)
        self._note("boxes that miss most of their own mask", misses)

    def _note_classes_of_crowds(self) -> None:
        dataset = self.dataset
        present, single = (
            set(dataset.class_index[rows].tolist()) for rows in (self.keep, self.keep & ~dataset.crowd)
        )
        flags = [index in present - single for index in range(len(dataset.class_names))]
        what = "classes whose objects are all marked iscrowd, and so are never trained on or scored"
        self.problems += tally(what, flags, dataset.class_names.__getitem__)

    def _areas(self, sizes: NDArray[np.float64]) -> NDArray[np.float64]:
        stated = self.dataset.areas
        width, height = sizes.T
        # The margin is wide so that no honest area, COCO's own included, is touched.
        too_large = (stated > 2 * (width + 1) * (height + 1)) & ~self.dataset.crowd
        impossible = ((stated <= 0) & (width * height > 0)) | too_large
        self._note("areas recomputed, being zero or far larger than their box", impossible)
        recompute = (impossible | np.isnan(stated)) & self.keep
        areas = np.where(recompute, width * height, stated)
        for row in np.flatnonzero(recompute & (self.kinds != masks.NO_MASK)).tolist():
            areas[row] = masks.mask_area(self._mask(row)) or areas[row]
        return areas
