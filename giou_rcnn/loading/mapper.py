"""One image of a data set, as the dict that a Detectron2 model takes."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import detection_utils
from detectron2.data import transforms as T
from detectron2.structures import BoxMode, Instances
from numpy.typing import ArrayLike, NDArray

from giou_rcnn.data import Dataset
from giou_rcnn.data.images import read_dataset_image
from giou_rcnn.data.masks import NO_MASK, RLE, mask_box
from giou_rcnn.data.rotation import corners_of
from giou_rcnn.families import family_of
from giou_rcnn.modeling.rcnn.augmentation import ResizedWindow

Sample = dict[str, Any]

_LEAST_VISIBLE = 0.3  # of an object's box, for it to be a target after a window has cut it


def usable_objects(dataset: Dataset, needs_masks: bool) -> NDArray[np.bool_]:
    return dataset.trainable & (dataset.mask_kinds != NO_MASK) if needs_masks else dataset.trainable


class Mapper:
    """Stock's `DatasetMapper`, on our image reader. Augmentation draws from NumPy's global generator."""

    def __init__(self, cfg: CfgNode, steps: list[T.Augmentation]) -> None:
        self._family = family_of(cfg)
        self._crops = isinstance(steps[0], T.RandomCrop)
        self._windows = any(isinstance(step, ResizedWindow) for step in steps)
        self._steps = T.AugmentationList(steps)
        self._channels = {"RGB": slice(None), "BGR": slice(None, None, -1)}[cfg.INPUT.FORMAT]
        self._mask_format = cfg.INPUT.MASK_FORMAT
        self.with_masks = cfg.MODEL.MASK_ON

    @classmethod
    def for_testing(cls, cfg: CfgNode) -> Self:
        return cls(cfg, detection_utils.build_augmentation(cfg, is_train=False))

    @classmethod
    def for_training(cls, cfg: CfgNode) -> list[Self]:
        """A batch uses one of these."""
        crop = [T.RandomCrop(cfg.INPUT.CROP.TYPE, cfg.INPUT.CROP.SIZE)] if cfg.INPUT.CROP.ENABLED else []
        return [cls(cfg, crop + steps) for steps in family_of(cfg).augmentations(cfg)]

    def from_pixels(self, rgb: NDArray[np.uint8], corners: ArrayLike = ()) -> tuple[Sample, T.Transform]:
        """`corners` are the objects' boxes, at which an augmentation may aim."""
        resized = T.AugInput(rgb, boxes=np.reshape(corners, (-1, 4)))
        transform = self._steps(resized)
        image = torch.from_numpy(resized.image[:, :, self._channels].transpose(2, 0, 1).copy())
        return {"image": image, "height": rgb.shape[0], "width": rgb.shape[1]}, transform

    def from_dataset(self, dataset: Dataset, index: int, usable: NDArray[np.bool_] | None = None) -> Sample:
        """With `usable`, a flag for each of the data set's objects, the sample holds those as targets."""
        rows = dataset.object_slice(index)
        objects = rows.start + np.flatnonzero([] if usable is None else usable[rows])
        corners = BoxMode.convert(dataset.boxes[objects], BoxMode.XYWH_ABS, BoxMode.XYXY_ABS)
        sample, transform = self.from_pixels(read_dataset_image(dataset, index), corners)
        sample.update(image_id=dataset.image_ids[index], file_name=dataset.image_files[index])
        if usable is not None:
            if self._windows:
                objects = objects[
                    _visible_shares(transform.apply_box(corners), sample["image"].shape) > _LEAST_VISIBLE
                ]
            sample["instances"] = self._targets(dataset, objects, transform, tuple(sample["image"].shape[1:]))
        return sample

    def _targets(
        self, dataset: Dataset, objects: NDArray[np.intp], transform: T.Transform, size: tuple[int, ...]
    ) -> Instances:
        annotations = []
        for row in objects.tolist():
            annotation = {
                "bbox": dataset.boxes[row].tolist(),
                "bbox_mode": BoxMode.XYWH_ABS,
                "category_id": int(dataset.class_index[row]),
            }
            mask = dataset.masks[row] if self.with_masks and dataset.masks is not None else None
            if isinstance(mask, list):
                annotation["segmentation"] = mask
            annotations.append(detection_utils.transform_instance_annotations(annotation, transform, size))
            if self._family.is_rotated:
                annotations[-1]["corners"] = transform.apply_coords(corners_of(dataset.rectangles[[row]])[0])
            if isinstance(mask, dict):
                annotations[-1]["segmentation"] = _transformed_rle(mask, transform, size)
        mask_format = "bitmask" if RLE in dataset.mask_kinds[objects] else self._mask_format
        targets = self._family.targets(annotations, size, mask_format)
        if self._crops and targets.has("gt_masks"):
            targets.gt_boxes = targets.gt_masks.get_bounding_boxes()
        return detection_utils.filter_empty_instances(targets)


def _transformed_rle(rle: dict[str, Any], transform: T.Transform, size: tuple[int, ...]) -> NDArray[np.bool_]:
    """For crops, resizes and flips. Stock would decode and resize a whole image for each object."""
    from giou_rcnn.data.run_lengths import sample_mask

    origin, unit = transform.apply_coords(np.array([[0.0, 0.0], [1.0, 1.0]]))
    x, y, width, height = mask_box(rle)
    places, sources = [], []
    for axis, (start, length) in enumerate([(x, width), (y, height)]):
        source = np.floor((np.arange(size[1 - axis]) + 0.5 - origin[axis]) / (unit - origin)[axis]).astype(
            np.int64
        )
        places.append(np.flatnonzero((source >= start) & (source < start + length)))
        sources.append(source[places[-1]])
    mask = np.zeros(size, bool)
    mask[np.ix_(places[1], places[0])] = sample_mask(rle, sources[1], sources[0])
    return mask


def _visible_shares(corners: NDArray[Any], shape: Sequence[int]) -> NDArray[np.float64]:
    whole, visible = (
        np.diff(each.reshape(-1, 2, 2), axis=1).prod(axis=(1, 2))
        for each in (corners, corners.clip(0, [shape[2], shape[1]] * 2))
    )
    return visible / whole
