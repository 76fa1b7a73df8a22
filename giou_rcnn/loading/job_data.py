"""Read and check all of a job's data before its first step."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from detectron2.config import CfgNode

from giou_rcnn.data import Dataset
from giou_rcnn.data.leaks import SharedImage, shared_images
from giou_rcnn.data.masks import PackedMasks
from giou_rcnn.errors import UserError
from giou_rcnn.loading.catalog import load_dataset

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobData:
    class_names: list[str]
    train: list[Dataset]
    test: dict[str, Dataset]

    @cached_property
    def digest(self) -> str:
        """Equal for the same labels, wherever they have been moved to."""
        digest = hashlib.sha256(repr((self.class_names, len(self.train))).encode())
        for d in (*self.train, *self.test.values()):
            for column in (
                d.image_sizes,
                d.image_index,
                d.class_index,
                d.boxes,
                d.areas,
                d.crowd,
                d.difficult,
            ):
                digest.update(column.tobytes())
            if isinstance(d.masks, PackedMasks):
                digest.update(d.masks.buffer.translate(None, b" \t\r\n"))  # however the file is indented
        return digest.hexdigest()


def _read(role: str, name: str, images: str) -> Dataset:
    dataset = load_dataset(name, images)
    counts = f"{len(dataset.boxes)} objects in {len(dataset.image_ids)} images"
    logger.info("%s: %s, %s from %s", role, name, counts, dataset.image_folder)
    for problem in dataset.problems:
        logger.warning("%s", problem)
    if not dataset.labelled:
        logger.warning("%s has no labels, so it gets detections but no scores", name)
    return dataset


def check_held_out(dataset: Dataset, train: Sequence[Dataset]) -> None:
    """Splits often number their images alike, so labels can find another split's pictures."""
    shared = shared_images(dataset, train)

    def labelled_alike(found: SharedImage) -> bool:
        ours = dataset.boxes[dataset.object_slice(found.image)]
        theirs = found.other.boxes[found.other.object_slice(found.other_image)]
        return ours.shape == theirs.shape and np.allclose(np.sort(ours, 0), np.sort(theirs, 0), atol=2)

    if dataset.labelled and 2 * sum(map(labelled_alike, shared)) < len(shared):
        raise UserError(
            f"{dataset.source} and the training labels give different boxes to the same images, such as "
            f"{shared[0].file}. If its own images are in another folder, name that with --val-images."
        )
    if shared:
        logger.warning(
            "%d images of %s are trained on too, which flatters its scores", len(shared), dataset.source
        )


def read_job_data(
    cfg: CfgNode, train_names: Sequence[str], known_classes: Sequence[str], *, may_change_classes: bool
) -> JobData:
    """`known_classes` are a checkpoint's. Their order is kept where the data has the same ones."""
    train = [_read("Train", name, cfg.GIOU.IMAGES) for name in train_names]
    test = {name: _read("Val", name, cfg.GIOU.VAL_IMAGES) for name in cfg.DATASETS.TEST}
    for dataset in test.values():
        check_held_out(dataset, train)
    names = list(dict.fromkeys(name for dataset in train or test.values() for name in dataset.class_names))
    if known_classes and (set(known_classes) == set(names) or not may_change_classes):
        names = list(known_classes)
    return JobData(
        names,
        [dataset.with_classes(names) for dataset in train],
        {name: dataset.with_classes(names) for name, dataset in test.items()},
    )
