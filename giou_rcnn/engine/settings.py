"""Which settings the launcher accepts, takes from a checkpoint, and lets change on resume."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from detectron2.config import CfgNode

from giou_rcnn import hub
from giou_rcnn.config import LOSS, apply_settings, flatten
from giou_rcnn.errors import UserError

logger = logging.getLogger(__name__)

# Anything else here would be ignored without a word.
_SUPPORTED: dict[str, list[Any]] = {
    "MODEL.META_ARCHITECTURE": ["GeneralizedRCNN"],
    "MODEL.KEYPOINT_ON": [False],
    "MODEL.LOAD_PROPOSALS": [False],
    "INPUT.FORMAT": ["BGR", "RGB"],
    "INPUT.RANDOM_FLIP": ["horizontal", "vertical", "none"],
    "DATALOADER.SAMPLER_TRAIN": ["TrainingSampler", "RepeatFactorTrainingSampler"],
    "TEST.AUG.ENABLED": [False],
    "TEST.PRECISE_BN.ENABLED": [False],
    "TEST.EXPECTED_RESULTS": [[]],
}
_LEAST = {
    "SOLVER.MAX_ITER": 1,
    "SOLVER.IMS_PER_BATCH": 1,
    "SOLVER.BASE_LR": 0,
    "SOLVER.WARMUP_ITERS": 0,
    "SOLVER.CHECKPOINT_PERIOD": 0,
    "GIOU.ACCUMULATION_STEPS": 1,
    "DATALOADER.NUM_WORKERS": 0,
    "TEST.EVAL_PERIOD": 0,
    "TEST.DETECTIONS_PER_IMAGE": 1,
}

# Prefixes of the settings that leave a resumed run the same experiment.
_MAY_CHANGE = (
    "SOLVER.",
    "DATASETS.",  # the labels themselves are compared
    "DATALOADER.NUM_WORKERS",
    "GIOU.ACC",
    "GIOU.IMAGES",
    "GIOU.PRECISION",
    "TEST.EVAL_PERIOD",
    "VIS_PERIOD",
    "CUDNN_BENCHMARK",
)
_ABOUT_THE_JOB = ("MODEL.DEVICE", "MODEL.WEIGHTS", "OUTPUT_DIR")


def check_settings(cfg: CfgNode) -> None:
    settings = flatten(cfg)
    for key, allowed in _SUPPORTED.items():
        if settings[key] not in allowed:
            raise UserError(
                f"{key} {settings[key]} is not supported; it takes {' or '.join(map(str, allowed))}"
            )
    for key, least in _LEAST.items():
        if not least <= settings[key] < math.inf:
            raise UserError(f"{key} must be {least} or more, not {settings[key]}")
    if settings[LOSS] == "iou" and not cfg.MODEL.ROI_HEADS.NAME.startswith("GIoU"):
        raise UserError(f"{cfg.MODEL.ROI_HEADS.NAME} has no iou loss: set MODEL.ROI_HEADS.NAME GIoUROIHeads")
    try:
        torch.empty(0, device=cfg.MODEL.DEVICE)
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"MODEL.DEVICE {cfg.MODEL.DEVICE} cannot be used: {str(error).splitlines()[0]}"
        ) from error


def take_input_settings(cfg: CfgNode, trained: CfgNode) -> None:
    """To fine-tune weights, feed them as they were fed."""
    stored = flatten(trained)
    apply_settings(cfg, {key: stored[key] for key in hub.NEEDED_SETTINGS})


def take_model_settings(cfg: CfgNode, trained: CfgNode, overrides: Mapping[str, Any]) -> None:
    """To score weights, build their model as it was trained, whatever the config file says."""
    model = ("MODEL.", "INPUT.", "TEST.DETECTIONS_PER_IMAGE")
    stored = {k: v for k, v in flatten(trained).items() if k.startswith(model) and k not in _ABOUT_THE_JOB}
    apply_settings(cfg, stored)
    apply_settings(cfg, {key: value for key, value in overrides.items() if key in stored})


def check_resume(cfg: CfgNode, earlier: CfgNode) -> None:
    before = flatten(earlier)
    changes = {
        key: f"{key} {before[key]} -> {value}"
        for key, value in flatten(cfg).items()
        # Stored configs have lists for nested tuples.
        if _as_lists(value) != _as_lists(before[key]) and key not in ("MODEL.DEVICE", "OUTPUT_DIR")
    }
    refused = [
        text for key, text in changes.items() if not key.startswith(_MAY_CHANGE) or "IMS_PER_BATCH" in key
    ]
    if refused:
        raise UserError(
            f"Cannot resume {cfg.OUTPUT_DIR} with changed settings: {'; '.join(refused)}. Undo the change, "
            "or start a new run in another OUTPUT_DIR; its MODEL.WEIGHTS can be this one's checkpoint."
        )
    for text in changes.values():
        logger.info("Changed from here on: %s", text)


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else value
