"""Which settings the launcher accepts, takes from a checkpoint, and lets change on resume."""

import itertools
import math
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.config import CfgNode

from giou_rcnn import hub
from giou_rcnn.config import apply_settings, as_lists, default_config, flatten
from giou_rcnn.errors import UserError
from giou_rcnn.families import FAMILIES, RCNN, family_of

# Anything else here would be ignored without a word.
_SUPPORTED: dict[str, list[Any]] = {
    "MODEL.META_ARCHITECTURE": list(FAMILIES),
    "MODEL.KEYPOINT_ON": [False],
    "MODEL.LOAD_PROPOSALS": [False],
    "INPUT.FORMAT": ["BGR", "RGB"],
    "INPUT.RANDOM_FLIP": ["horizontal", "vertical", "none"],
    "MODEL.RPN.BBOX_REG_LOSS_TYPE": ["smooth_l1", "giou", "diou", "ciou"],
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
    "INPUT.MIN_SIZE_TEST": 0,
    "INPUT.MAX_SIZE_TEST": 1,
}

_ABOUT_THE_JOB = ("MODEL.DEVICE", "MODEL.WEIGHTS", "OUTPUT_DIR")


@contextmanager
def blaming_settings(action: str) -> Iterator[None]:
    """Around the first use of a setting. Detectron2 refuses a bad one with whichever error is at hand."""
    try:
        yield
    except UserError:
        raise
    except (AssertionError, ValueError, LookupError, TypeError, NotImplementedError) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = str(error).strip().splitlines()[-1:] or [place.line or repr(error)]
        raise UserError(f"Cannot {action} with these settings: {cause[0]} (in {place.name})") from error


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
    _refuse_another_familys(cfg)
    if settings[RCNN.loss] == "iou" and not cfg.MODEL.ROI_HEADS.NAME.startswith("GIoU"):
        raise UserError(f"{cfg.MODEL.ROI_HEADS.NAME} has no iou loss: set MODEL.ROI_HEADS.NAME GIoUROIHeads")
    try:
        torch.empty(0, device=cfg.MODEL.DEVICE)
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"MODEL.DEVICE {cfg.MODEL.DEVICE} cannot be used: {str(error).splitlines()[0]}"
        ) from error


def _refuse_another_familys(cfg: CfgNode) -> None:
    """The model would ignore them, and the run would not be what its command says."""
    own, defaults = family_of(cfg), flatten(default_config())
    changed = [key for key, value in flatten(cfg).items() if as_lists(value) != as_lists(defaults[key])]
    for key, other in itertools.product(changed, FAMILIES.values()):
        if other is not own and key.startswith(other.own_settings):
            ending = key[key.rfind(".") :]
            twins = [twin for twin in defaults if twin.startswith(own.own_settings) and twin.endswith(ending)]
            advice = f" Did you mean {' or '.join(twins)}?" if twins else ""
            raise UserError(f"{key} is a setting of {other.name}, and this model is {own.name}.{advice}")


def take_input_settings(cfg: CfgNode, trained: CfgNode, overrides: Mapping[str, Any]) -> None:
    """To fine-tune weights, feed them as they were fed, unless the command says otherwise."""
    stored = flatten(trained)
    apply_settings(cfg, {key: stored[key] for key in hub.NEEDED_SETTINGS if key not in overrides})


def take_model_settings(cfg: CfgNode, trained: CfgNode, overrides: Mapping[str, Any]) -> None:
    """To score weights, build their model as it was trained, whatever the config file says."""
    model = ("MODEL.", "INPUT.", "TEST.DETECTIONS_PER_IMAGE")
    stored = {k: v for k, v in flatten(trained).items() if k.startswith(model) and k not in _ABOUT_THE_JOB}
    apply_settings(cfg, stored)
    apply_settings(cfg, {key: value for key, value in overrides.items() if key in stored})
