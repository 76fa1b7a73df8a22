"""Fill in what a command leaves open: the config, the image size, the length, the split and the folder."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from giou_rcnn.checkpoint.run_folder import RunFolder, new_numbered_folder
from giou_rcnn.config.overrides import LENGTH, as_lists, flatten
from giou_rcnn.data import Dataset
from giou_rcnn.data.class_choice import refuse_unknown_classes, with_chosen_classes
from giou_rcnn.data.columns import has_turned_boxes
from giou_rcnn.data.masks import NO_MASK, mask_area
from giou_rcnn.data.split import joined
from giou_rcnn.engine.holding_out import DEFAULT_SHARE, Sides, Split, stored_sides
from giou_rcnn.engine.lineage import ancestors
from giou_rcnn.engine.request import JobRequest
from giou_rcnn.engine.resuming import refuse_used
from giou_rcnn.errors import UserError
from giou_rcnn.families import RCNN, ROTATED, family_of
from giou_rcnn.families.rcnn import RCNNFamily
from giou_rcnn.loading.catalog import load_dataset
from giou_rcnn.outputs import locked

logger = logging.getLogger(__name__)

_RUNS = Path("runs")
_RECIPES = {"cpu": "quick_schedules", "cuda": "finetune"}
_ARCHITECTURE = "MODEL.META_ARCHITECTURE"
_SMALL_OBJECT = 16  # pixels a side that nine objects in ten should reach in the network's input
_LARGEST_SIDE = {"cpu": 800, "cuda": 1600}
# A run sees this many images times the cube root of their number, and at least each one this often.
_EFFORT = {"cpu": (200, 1), "cuda": (2800, 3)}
_SIZE_KEYS = ("INPUT.MIN_SIZE_TRAIN", "INPUT.MAX_SIZE_TRAIN", "INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST")


def completed(request: JobRequest) -> JobRequest:
    """The same job, with a config and overrides that say everything."""
    stated, is_open = request.stated_config(), request.leaves_config_open()
    folder = None if is_open and "OUTPUT_DIR" not in request.overrides else RunFolder(stated.OUTPUT_DIR)
    begun = stored_sides(folder.path) if folder and request.resume and folder.is_used() else None
    share = _share_to_hold_out(request, stated, begun)
    if not (is_open or share or request.epochs) or not stated.DATASETS.TRAIN:
        return request
    if folder:
        refuse_used(folder, request.resume)
        if share and folder.is_used() and not begun:
            raise UserError(f"{folder.path} began without --val {share:g}, so it cannot go on with it")

    datasets = [load_dataset(name, stated.GIOU.IMAGES) for name in stated.DATASETS.TRAIN]
    split = Split(stated, datasets, share, folder.path.parent if folder else _RUNS, begun) if share else None
    if split:
        train = split.train
    else:
        refuse_unknown_classes(stated.GIOU.CLASSES, datasets)
        train = with_chosen_classes(joined(datasets), stated.GIOU.CLASSES)
    if is_open:
        request = _with_model(request, stated, train)
    if request.epochs or (is_open and LENGTH not in request.overrides):
        request = _with_length(request, len(train.image_ids))
    path = folder.path if folder else new_numbered_folder(_RUNS, "run")
    settings: dict[str, Any] = {"OUTPUT_DIR": str(path)}
    if is_open:
        logger.info("Folder: %s", path)
    if split:
        with locked(path):
            settings |= split.store(path)
    return replace(request, overrides={**request.overrides, **settings})


def _share_to_hold_out(request: JobRequest, stated: CfgNode, begun: Sides | None) -> float | None:
    if begun and "DATASETS.TRAIN" not in request.overrides and request.val_share in (None, begun.share):
        return None  # the stored config names the split already
    if request.val_share or request.config_file or stated.DATASETS.TEST:
        return request.val_share
    return begun.share if begun else DEFAULT_SHARE if request.leaves_config_open() else None


def _with_model(request: JobRequest, stated: CfgNode, train: Dataset) -> JobRequest:
    if not train.trainable.any():
        raise UserError(f"{train.source} has no objects to train on")
    trained = next(ancestors(stated.MODEL.WEIGHTS), None)
    has_masks = stated.MODEL.MASK_ON if "MODEL.MASK_ON" in request.overrides else _has_outlines(train)
    if _ARCHITECTURE in request.overrides:
        family = family_of(stated)
    elif trained and family_of(trained) is not RCNN:
        family = family_of(trained)
    else:
        family = ROTATED if has_turned_boxes(train) and not has_masks else RCNN
    name = f"GIoU/{_RECIPES[_device(stated)]}/{family.recipe(has_masks)}"
    cfg = replace(request, config_file=name).stated_config()
    chosen = _architecture(trained, cfg) if trained else {}
    sides = [
        side
        for key in _SIZE_KEYS[::2]
        if key in request.overrides
        for side in np.ravel(flatten(cfg)[key]).tolist()
    ]
    if sides:
        chosen |= _sizes(cfg, max(sides))
    elif isinstance(family, RCNNFamily) and (side := _side_for_objects(cfg, train)) > cfg.INPUT.MIN_SIZE_TEST:
        # Training sees windows of the usual area, so that a step takes no longer.
        chosen |= _sizes(cfg, side) | {
            "INPUT.RCNN.WINDOW": round(math.sqrt(cfg.INPUT.MIN_SIZE_TEST * cfg.INPUT.MAX_SIZE_TEST))
        }
    request = replace(request, config_file=name, overrides={**chosen, **request.overrides})
    cfg = request.stated_config()
    logger.info("Model: %s, from %s", family_of(cfg).title(flatten(cfg)), name)
    logger.info(
        "Image size: %d pixels on the shorter side%s",
        cfg.INPUT.MIN_SIZE_TEST,
        ", raised because the objects are small" * ("INPUT.RCNN.WINDOW" in chosen),
    )
    return request


def _device(cfg: CfgNode) -> str:
    return "cpu" if cfg.MODEL.DEVICE.startswith("cpu") else "cuda"


def _has_outlines(train: Dataset) -> bool:
    """Mask R-CNN leaves out objects without a mask. Some tools give every box itself as its mask."""
    masked = np.flatnonzero(train.trainable & (train.mask_kinds != NO_MASK))
    if train.masks is None or len(masked) < 0.95 * train.trainable.sum():
        return False
    sample = masked[:: 1 + len(masked) // 200].tolist()
    filled = np.array([mask_area(train.masks[row]) for row in sample]) / train.boxes[sample, 2:].prod(axis=1)
    return bool(np.quantile(filled, 0.1) < 0.95)


def _architecture(trained: CfgNode, cfg: CfgNode) -> dict[str, Any]:
    """The layers that the starting weights have, where the config has others."""
    now, own = flatten(cfg), ("MODEL.DEVICE", "MODEL.WEIGHTS", "MODEL.MASK_ON", _ARCHITECTURE)
    return {
        key: value
        for key, value in flatten(trained).items()
        if key.startswith("MODEL.")
        and key not in own
        and as_lists(value) != as_lists(now[key])
        and not any(word in key for word in ("NUM_CLASSES", "_LOSS_", "TOPK", "BATCH_SIZE"))
    }


def _side_for_objects(cfg: CfgNode, train: Dataset) -> int:
    """No more than twice the images' own, past which enlarging shows the network nothing new."""
    shorter = train.image_sizes.min(axis=1)
    shares = (np.sqrt(train.boxes[:, 2:].prod(axis=1)) / shorter[train.image_index])[train.trainable]
    side = min(_SMALL_OBJECT / np.quantile(shares, 0.1), 2 * np.median(shorter), _LARGEST_SIDE[_device(cfg)])
    return 32 * int(side // 32)


def _sizes(cfg: CfgNode, side: int) -> dict[str, Any]:
    longest = side * 5 // 3  # as in Detectron2's 800 by 1333
    return (
        dict(zip(_SIZE_KEYS, ((side,), longest, side, longest), strict=True))
        if isinstance(family_of(cfg), RCNNFamily)
        else {}
    )


def _with_length(request: JobRequest, images: int) -> JobRequest:
    cfg = request.stated_config()
    factor, least = _EFFORT[_device(cfg)]
    epochs, batch = (
        request.epochs or max(least, factor * math.cbrt(images) / images),
        cfg.SOLVER.IMS_PER_BATCH,
    )
    steps = math.ceil(epochs * images / batch)
    logger.info(
        "Length: %d steps of %d images, or %.3g passes over the %d training images",
        steps,
        batch,
        epochs,
        images,
    )
    return replace(request, overrides={**request.overrides, LENGTH: steps})
