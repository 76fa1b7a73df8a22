"""The runs that starting weights descend from, and the data that those have seen."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from detectron2.config import CfgNode

from giou_rcnn.checkpoint.file import read_checkpoint
from giou_rcnn.checkpoint.run_folder import RunFolder
from giou_rcnn.data import Dataset
from giou_rcnn.errors import UserError
from giou_rcnn.loading.catalog import is_official, load_dataset

logger = logging.getLogger(__name__)


def ancestors(weights: str) -> Iterator[CfgNode]:
    """The config of each run, the latest first, for as long as their weights are still in place."""
    seen = set()
    while weights and (path := Path(weights)).exists() and path not in seen:
        seen.add(path)
        folder = RunFolder(path if path.is_dir() else path.parent)
        try:
            cfg = folder.read_config() if path.is_dir() else read_checkpoint(path, lazily=True).config
        except UserError:  # a damaged ancestor must not stop its descendants
            return
        if cfg is None:
            return
        if not Path(cfg.OUTPUT_DIR).exists() or folder.config.exists():  # the run may have been moved
            cfg.OUTPUT_DIR = str(folder.path)
            folder.adopt_split(cfg)
        yield cfg
        weights = cfg.MODEL.WEIGHTS


def data_of(runs: Iterable[CfgNode], role: str = "TRAIN") -> list[Dataset]:
    """Not the public benchmarks, which would take long to search and are pretrained on as a rule."""
    places = {
        (name, cfg.GIOU.IMAGES if role == "TRAIN" else cfg.GIOU.VAL_IMAGES): None
        for cfg in runs
        for name in cfg.DATASETS[role]
    }
    datasets = []
    for name, images in places:
        try:
            datasets += [] if is_official(name) else [load_dataset(name, images)]
        except UserError as error:
            logger.warning("Cannot search the images that the weights have seen for copies: %s", error)
    return datasets
