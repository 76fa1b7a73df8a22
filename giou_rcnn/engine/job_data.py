"""Read and check all of a job's data before its first step, and fit the config to it."""

import hashlib
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from detectron2.config import CfgNode

from giou_rcnn.config import apply_settings
from giou_rcnn.data import Dataset
from giou_rcnn.data.masks import POLYGONS, RLE, PackedMasks
from giou_rcnn.engine.catalog import load_dataset
from giou_rcnn.engine.samples import usable_objects
from giou_rcnn.errors import UserError
from giou_rcnn.families import RCNN, family_of
from giou_rcnn.metrics import detection_limit

logger = logging.getLogger(__name__)

STANDARD_DETECTION_LIMIT = 100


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
    trained_on = {file: (source, index) for source in train for index, file in enumerate(source.image_files)}
    shared = [(index, file) for index, file in enumerate(dataset.image_files) if file in trained_on]

    def labelled_alike(index: int, file: str) -> bool:
        source, row = trained_on[file]
        ours, theirs = dataset.boxes[dataset.object_slice(index)], source.boxes[source.object_slice(row)]
        return ours.shape == theirs.shape and np.allclose(np.sort(ours, 0), np.sort(theirs, 0), atol=2)

    if dataset.labelled and 2 * sum(labelled_alike(*image) for image in shared) < len(shared):
        raise UserError(
            f"{dataset.source} and the training labels give different boxes to the same images, such as "
            f"{shared[0][1]}. If its own images are in another folder, name that with --val-images."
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


def fit_config(cfg: CfgNode, data: JobData, chosen: Collection[str]) -> None:
    """Set what follows from the data. A detection limit or mask format whose key is `chosen` stays."""
    names = data.class_names
    cfg.GIOU.CLASS_NAMES = names
    apply_settings(cfg, {family_of(cfg).num_classes: len(names)})
    logger.info("Classes (%d): %s", len(names), ", ".join(names[:10]) + (", ..." if len(names) > 10 else ""))

    datasets = [*data.train, *data.test.values()]
    limit = max(detection_limit(dataset) for dataset in datasets)
    crowded = limit > max(cfg.TEST.DETECTIONS_PER_IMAGE, STANDARD_DETECTION_LIMIT)
    if crowded and "TEST.DETECTIONS_PER_IMAGE" not in chosen:
        cfg.TEST.DETECTIONS_PER_IMAGE = limit
        for key in ("PRE_NMS_TOPK_TEST", "POST_NMS_TOPK_TEST") if family_of(cfg) is RCNN else ():
            cfg.MODEL.RPN[key] = max(cfg.MODEL.RPN[key], 3 * limit)  # several proposals land on each object
        logger.info("The images are crowded, so the model may make %d detections in each", limit)

    if cfg.MODEL.MASK_ON:
        # Under "polygon", only an image that has an RLE mask gets bitmasks, which are far larger.
        kinds = {kind for d in data.train or datasets for kind in np.unique(d.mask_kinds[d.trainable])}
        if "INPUT.MASK_FORMAT" not in chosen:
            cfg.INPUT.MASK_FORMAT = "bitmask" if RLE in kinds and POLYGONS not in kinds else "polygon"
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
