"""Read and check all of a job's data before its first step, and fit the config to it."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from detectron2.config import CfgNode

from giou_rcnn.data import Dataset
from giou_rcnn.engine.catalog import load_dataset
from giou_rcnn.engine.samples import usable_objects
from giou_rcnn.errors import UserError
from giou_rcnn.metrics import detection_limit

logger = logging.getLogger(__name__)

STANDARD_DETECTION_LIMIT = 100


@dataclass(frozen=True)
class JobData:
    class_names: list[str]
    train: list[Dataset]
    test: dict[str, Dataset]

    def digest(self) -> str:
        """Equal for the same labels, wherever they have been moved to."""
        digest = hashlib.sha256(repr((self.class_names, len(self.train))).encode())
        for dataset in (*self.train, *self.test.values()):
            for column in (dataset.image_sizes, dataset.image_index, dataset.class_index, dataset.boxes):
                digest.update(column.tobytes())
        return digest.hexdigest()


def _read(role: str, name: str, images: str) -> Dataset:
    dataset = load_dataset(name, images)
    logger.info("%s: %s, %d images, %d objects", role, name, len(dataset.image_ids), len(dataset.boxes))
    for problem in dataset.problems:
        logger.warning("%s", problem)
    return dataset


def read_job_data(
    cfg: CfgNode, train_names: Sequence[str], known_classes: Sequence[str], *, may_change_classes: bool
) -> JobData:
    """`known_classes` are a checkpoint's. Their order is kept where the data has the same ones."""
    train = [_read("Train", name, cfg.GIOU.IMAGES) for name in train_names]
    test = {name: _read("Val", name, cfg.GIOU.IMAGES) for name in cfg.DATASETS.TEST}
    names = list(dict.fromkeys(name for dataset in train or test.values() for name in dataset.class_names))
    if known_classes and (set(known_classes) == set(names) or not may_change_classes):
        names = list(known_classes)
    return JobData(
        names,
        [dataset.with_classes(names) for dataset in train],
        {name: dataset.with_classes(names) for name, dataset in test.items()},
    )


def fit_config(cfg: CfgNode, data: JobData, *, keep_detection_limit: bool) -> None:
    names = data.class_names
    cfg.GIOU.CLASS_NAMES = names
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(names)
    logger.info("Classes (%d): %s", len(names), ", ".join(names[:10]) + (", ..." if len(names) > 10 else ""))

    datasets = [*data.train, *data.test.values()]
    limit = max(detection_limit(dataset) for dataset in datasets)
    if limit > max(cfg.TEST.DETECTIONS_PER_IMAGE, STANDARD_DETECTION_LIMIT) and not keep_detection_limit:
        cfg.TEST.DETECTIONS_PER_IMAGE = limit
        for key in ("PRE_NMS_TOPK_TEST", "POST_NMS_TOPK_TEST"):
            cfg.MODEL.RPN[key] = max(cfg.MODEL.RPN[key], 3 * limit)  # several proposals land on each object
        logger.info("The images are crowded, so the model may make %d detections in each", limit)

    if cfg.MODEL.MASK_ON:
        cfg.INPUT.MASK_FORMAT = "bitmask" if any(d.mask_format == "bitmask" for d in datasets) else "polygon"
        for dataset in data.train:
            if dataset.masks is None:
                raise UserError(
                    f"{dataset.source} has no masks: use a faster_rcnn config, or MODEL.MASK_ON False"
                )
            maskless = np.flatnonzero(dataset.trainable & ~usable_objects(dataset, needs_masks=True))
            if len(maskless):
                first = dataset.image_files[dataset.image_index[maskless[0]]]
                logger.warning(
                    "%d objects without a mask are not trained on; one is in %s", len(maskless), first
                )
