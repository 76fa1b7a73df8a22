"""The types in which a config trains and predicts."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from detectron2.config import CfgNode

from giou_rcnn.errors import UserError
from giou_rcnn.speed.precision import autocast, resolve_precision


def compute_dtype(cfg: CfgNode) -> torch.dtype:
    dtype = resolve_precision(cfg.GIOU.PRECISION, torch.device(cfg.MODEL.DEVICE), cfg.SOLVER.AMP.ENABLED)
    if cfg.GIOU.ACCELERATE:
        return dtype
    # Stock's RoIAlign casts boxes to the features' type, and bf16 rounds a coordinate of 1029 to 1032.
    if cfg.GIOU.PRECISION == "bf16":
        raise UserError("GIOU.PRECISION bf16 needs GIOU.ACCELERATE True, which keeps box geometry in fp32")
    asked_for_fp16 = cfg.GIOU.PRECISION == "fp16" or cfg.SOLVER.AMP.ENABLED
    return dtype if dtype == torch.float16 and asked_for_fp16 else torch.float32


def inference_dtype(cfg: CfgNode) -> torch.dtype:
    """Auto is fp32 here: in bf16 other boxes survive NMS, and AP moves as much as between two losses."""
    return torch.float32 if cfg.GIOU.PRECISION == "auto" else compute_dtype(cfg)


def in_precision(cfg: CfgNode) -> AbstractContextManager[Any]:
    return autocast(cfg.MODEL.DEVICE, compute_dtype(cfg))


def in_inference_precision(cfg: CfgNode) -> AbstractContextManager[Any]:
    return autocast(cfg.MODEL.DEVICE, inference_dtype(cfg))
