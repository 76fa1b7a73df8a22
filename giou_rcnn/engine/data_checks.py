"""Refuse data on which training would be pointless, or a score too high."""

import logging

import numpy as np
from detectron2.config import CfgNode

from giou_rcnn.data.leaks import check_held_out
from giou_rcnn.data.messages import first_few
from giou_rcnn.engine.lineage import ancestors, data_of
from giou_rcnn.errors import UserError
from giou_rcnn.loading.catalog import is_official
from giou_rcnn.loading.job_data import JobData

logger = logging.getLogger(__name__)


def refuse_unlearnable_classes(data: JobData) -> None:
    present = {index for d in data.train for index in np.unique(d.class_index)}
    single = {index for d in data.train for index in np.unique(d.class_index[~d.crowd])}
    if names := [data.class_names[index] for index in sorted(present - single)]:
        raise UserError(
            f"Every object of {first_few(names)} is marked iscrowd, so the model could not learn it. "
            "Some tools mark every painted mask so: set iscrowd to 0, or remove those objects."
        )


def check_leaks(cfg: CfgNode, data: JobData) -> None:
    if cfg.GIOU.ALLOW_LEAKS:
        return
    if _are_official_splits(cfg, data) or not data.test:
        return
    earlier = data_of(ancestors(cfg.MODEL.WEIGHTS))
    for role, seen in {"--train": data.train, "the weights' training data": earlier}.items():
        for dataset in data.test.values():
            for line in check_held_out(dataset, seen, role) if dataset.labelled else ():
                logger.warning("%s", line)


def _are_official_splits(cfg: CfgNode, data: JobData) -> bool:
    """Published scores rest on the benchmarks' splits as they are, with whatever copies they hold."""
    names = [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST]
    trained_on = {file for dataset in data.train for file in dataset.image_files}
    apart = all(trained_on.isdisjoint(dataset.image_files) for dataset in data.test.values())
    return apart and all(map(is_official, names))
