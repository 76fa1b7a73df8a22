"""Read and check all of a job's data before its first step."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from detectron2.config import CfgNode

from giou_rcnn.data import Dataset
from giou_rcnn.data.class_choice import refuse_unknown_classes
from giou_rcnn.data.identity import loose_name
from giou_rcnn.data.masks import PackedMasks
from giou_rcnn.data.pixel_range import UNMEASURED, PixelRange, range_to_use
from giou_rcnn.loading.catalog import load_dataset

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobData:
    class_names: list[str]
    train: list[Dataset]
    test: dict[str, Dataset]

    @cached_property
    def digest(self) -> str:
        """Equal for the same labels, wherever they have been moved to.

        Stored runs and studies hold it, so it covers the boxes as stated, less flat and backward ones.
        """
        digest = hashlib.sha256(repr((self.class_names, len(self.train))).encode())
        for d in (*self.train, *self.test.values()):
            boxes = d.boxes if d.stated_boxes is None else d.stated_boxes
            rows = (boxes[:, 2:] > 0).all(axis=1) & (True if d.degenerate is None else ~d.degenerate)
            digest.update(d.image_sizes.tobytes())
            for column in d.image_index, d.class_index, boxes, d.areas, d.crowd, d.difficult:
                digest.update(column[rows].tobytes())
            if isinstance(d.masks, PackedMasks):
                digest.update(
                    d.masks.text_of(rows).translate(None, b" \t\r\n")
                )  # however the file is indented
        return digest.hexdigest()

    @cached_property
    def images_digest(self) -> str:
        """Equal if each image is still the same one within its folder, and has the same boxes."""
        digest = hashlib.sha256()
        for d in (*self.train, *self.test.values()):
            start = len(d.image_folder)
            names = [loose_name(file[start:]) for file in d.image_files]
            digest.update(
                ascii(names).encode() + (d.boxes if d.rotated_boxes is None else d.rotated_boxes).tobytes()
            )
        return digest.hexdigest()

    def with_pixel_range(self, pixel_range: PixelRange) -> Self:
        def changed(dataset: Dataset) -> Dataset:
            as_it_began = self.train and pixel_range == UNMEASURED  # an earlier release's run trains on alike
            return replace(
                dataset,
                pixel_range=pixel_range if as_it_began else range_to_use(pixel_range, dataset.value_span),
            )

        test = {name: changed(dataset) for name, dataset in self.test.items()}
        return replace(self, train=list(map(changed, self.train)), test=test)


def _read(role: str, name: str, images: str, classes: str) -> Dataset:
    dataset = load_dataset(name, images, classes)
    counts = f"{len(dataset.boxes)} objects in {len(dataset.image_ids)} images"
    logger.info("%s: %s, %s from %s", role, name, counts, dataset.image_folder)
    for problem in dataset.problems:
        logger.warning("%s", problem)
    if not dataset.labelled:
        logger.warning("%s has no labels, so it gets detections but no scores", name)
    return dataset


def read_job_data(
    cfg: CfgNode, train_names: Sequence[str], known_classes: Sequence[str], *, may_change_classes: bool
) -> JobData:
    """`known_classes` are a checkpoint's. Their order is kept where the data has the same ones."""
    train = [_read("Train", name, cfg.GIOU.IMAGES, cfg.GIOU.CLASSES) for name in train_names]
    test = {name: _read("Val", name, cfg.GIOU.VAL_IMAGES, cfg.GIOU.CLASSES) for name in cfg.DATASETS.TEST}
    if train:
        refuse_unknown_classes(cfg.GIOU.CLASSES, [*train, *test.values()])
    names = list(dict.fromkeys(name for dataset in train or test.values() for name in dataset.class_names))
    suits = set(known_classes) == set(names) or not may_change_classes
    if known_classes and suits:
        names = list(known_classes)
    return JobData(
        names,
        [dataset.with_classes(names) for dataset in train],
        {name: dataset.with_classes(names) for name, dataset in test.items()},
    )
