"""Refuse the settings that would fail, or that the model would ignore."""

import itertools
import math
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.config import CfgNode

from giou_rcnn.config.defaults import default_config
from giou_rcnn.config.overrides import as_lists, flatten
from giou_rcnn.errors import UserError, modules_behind
from giou_rcnn.families import FAMILIES, family_of

# Anything else here would be ignored without a word.
_SUPPORTED: dict[str, list[Any]] = {
    "MODEL.KEYPOINT_ON": [False],
    "MODEL.LOAD_PROPOSALS": [False],
    "GIOU.OPTIMIZER": ["sgd", "adamw"],
    "INPUT.FORMAT": ["BGR", "RGB"],
    "INPUT.MASK_FORMAT": ["polygon", "bitmask"],
    "INPUT.RANDOM_FLIP": ["horizontal", "vertical", "none"],
    "MODEL.RPN.BBOX_REG_LOSS_TYPE": ["smooth_l1", "giou", "diou", "ciou"],
    "DATALOADER.SAMPLER_TRAIN": ["TrainingSampler", "RepeatFactorTrainingSampler"],
    "TEST.AUG.ENABLED": [False],
    "TEST.PRECISE_BN.ENABLED": [False],
    "TEST.EXPECTED_RESULTS": [[]],
}
_TENSOR_HELPERS = ("detectron2.structures", "detectron2.layers.wrappers")
_LEAST = {
    "SOLVER.MAX_ITER": 1,
    "SOLVER.IMS_PER_BATCH": 1,
    "SOLVER.BASE_LR": 0,
    "SOLVER.WARMUP_ITERS": 0,
    "SOLVER.CHECKPOINT_PERIOD": 0,
    "GIOU.ACCUMULATION_STEPS": 1,
    "GIOU.KEEP_CHECKPOINTS": -1,
    "GIOU.BACKBONE_LR_FACTOR": 0,
    "INPUT.RCNN.WINDOW": 0,
    "MODEL.ROI_HEADS.JITTERED_PROPOSALS": 0,
    "DATALOADER.NUM_WORKERS": 0,
    "TEST.EVAL_PERIOD": 0,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 1,
    "MODEL.ROI_HEADS.POSITIVE_FRACTION": 0,
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 1,
    "MODEL.RPN.POSITIVE_FRACTION": 0,
    **{f"MODEL.RPN.{stage}_NMS_TOPK_{use}": 1 for stage in ("PRE", "POST") for use in ("TRAIN", "TEST")},
    "TEST.DETECTIONS_PER_IMAGE": 1,
    "INPUT.MIN_SIZE_TEST": 0,
    "INPUT.MAX_SIZE_TEST": 1,
}


@contextmanager
def blaming_settings(action: str) -> Iterator[None]:
    """Around the first use of a setting. Detectron2 refuses a bad one with whichever error is at hand."""
    try:
        yield
    except UserError:
        raise
    except (AssertionError, ValueError, LookupError, TypeError, NotImplementedError) as error:
        if not _is_detectron2s_refusal(error):
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = str(error).strip().splitlines()[-1:] or [place.line or repr(error)]
        if isinstance(error, KeyError) and " " not in cause[0]:
            cause = [f"there is nothing called {cause[0]}"]
        raise UserError(f"Cannot {action} with these settings: {cause[0]} (in {place.name})") from error


def _is_detectron2s_refusal(error: Exception) -> bool:
    """Whether their code raised it, not ours. Their tensor helpers only check what we pass them."""
    for module in modules_behind(error):
        if module.startswith("giou_rcnn"):
            return False
        if module.startswith(("detectron2", "fvcore")) and not module.startswith(_TENSOR_HELPERS):
            return True
    return False


def check_settings(cfg: CfgNode, named: Collection[str]) -> None:
    """`named` are the keys that the command sets."""
    settings = flatten(cfg)
    for key, allowed in _SUPPORTED.items():
        if settings[key] not in allowed:
            raise UserError(
                f"{key} {settings[key]} is not supported; it takes {' or '.join(map(str, allowed))}"
            )
    for key, least in _LEAST.items():
        if not least <= settings[key] < math.inf:
            raise UserError(f"{key} must be {least} or more, not {settings[key]}")
    if not 0 <= cfg.GIOU.ADAM_BETA2 < 1:
        raise UserError(f"GIOU.ADAM_BETA2 must be from 0 to under 1, not {cfg.GIOU.ADAM_BETA2}")
    _check_pixel_range(cfg.GIOU.PIXEL_RANGE)
    _refuse_unread(cfg, named)
    if refusal := family_of(cfg).refusal(cfg):
        raise UserError(refusal)
    try:
        torch.empty(0, device=cfg.MODEL.DEVICE)
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"MODEL.DEVICE {cfg.MODEL.DEVICE} cannot be used: {str(error).splitlines()[0]}"
        ) from error


def _check_pixel_range(ends: list[Any]) -> None:
    if ends and not (list(map(type, ends)) in ([int, int], [float, float]) and ends[0] < ends[1]):
        raise UserError(f"GIOU.PIXEL_RANGE takes [black, white], such as [0, 4095] or [0.0, 1.0], not {ends}")


def _unread_settings(cfg: CfgNode) -> dict[str, str]:
    """Prefixes of the keys that belong to another family's model, and that family's name."""
    others = (family for family in reversed(FAMILIES.values()) if family is not family_of(cfg))
    own = family_of(cfg).own_settings
    return {prefix: family.name for family in others for prefix in family.own_settings if prefix not in own}


def _other_backbone(cfg: CfgNode) -> str:
    return "MODEL.RESNETS." if cfg.MODEL.BACKBONE.NAME == "build_darknet53_backbone" else "MODEL.DARKNET."


def _refuse_unread(cfg: CfgNode, named: Collection[str]) -> None:
    """The model would ignore them, and the run would not be what its command says."""
    own, defaults = family_of(cfg), flatten(default_config())
    changed = [key for key, value in flatten(cfg).items() if as_lists(value) != as_lists(defaults[key])]
    for key, (prefix, other) in itertools.product([*named, *changed], _unread_settings(cfg).items()):
        if key.startswith(prefix):
            ending = key[key.rfind(".") :]
            twins = [twin for twin in defaults if twin.startswith(own.own_settings) and twin.endswith(ending)]
            advice = f" Did you mean {' or '.join(twins)}?" if twins else ""
            raise UserError(f"{key} is a setting of {other}, and this model is {own.name}.{advice}")
    for key in named:
        if key.startswith(_other_backbone(cfg)):
            raise UserError(f"{key} is not read by this model's backbone, {cfg.MODEL.BACKBONE.NAME}")


def depends_on_batch_split(cfg: CfgNode) -> bool:
    """Batch norm that is not frozen takes its statistics from one micro-batch."""
    unread = (*_unread_settings(cfg), _other_backbone(cfg))
    norms = [
        norm for key, norm in flatten(cfg).items() if key.endswith(".NORM") and not key.startswith(unread)
    ]
    return any("BN" in norm and norm != "FrozenBN" for norm in norms)
