"""Refuse the settings under which YOLOv3 would not build, or would train to no purpose."""

import math
from operator import attrgetter
from typing import Any

import torch
from detectron2.config import CfgNode

from giou_rcnn.errors import UserError
from giou_rcnn.modeling.yolo.anchors import STRIDES
from giou_rcnn.modeling.yolo.head import ANCHORS_PER_CELL

_RANGES = {
    "MODEL.YOLO.IGNORE_THRESH": (0, 1),
    "MODEL.YOLO.SCORE_THRESH_TEST": (0, 1),
    "MODEL.YOLO.NMS_THRESH_TEST": (0, 1),
    "INPUT.YOLO.JITTER": (0, 0.9),
    "INPUT.YOLO.HUE": (0, 0.5),
    "INPUT.YOLO.SATURATION": (1, math.inf),
    "INPUT.YOLO.EXPOSURE": (1, math.inf),
}


def check_settings(cfg: CfgNode, strides: tuple[int, ...]) -> None:
    if strides != STRIDES or len(cfg.MODEL.YOLO.CONV_DIMS) != len(STRIDES):
        raise UserError(f"YOLOv3 needs backbone features at strides {STRIDES}, and a CONV_DIMS for each")
    for key, (least, most) in _RANGES.items():
        if not least <= (value := attrgetter(key)(cfg)) <= most:
            raise UserError(f"{key} must be from {least} to {most}, not {value}")
    if not _are_anchors(cfg.MODEL.YOLO.ANCHORS):
        raise UserError("MODEL.YOLO.ANCHORS takes nine [width, height] pairs in pixels, from the smallest")
    if cfg.INPUT.MIN_SIZE_TEST != cfg.INPUT.MAX_SIZE_TEST:
        raise UserError(
            "YOLOv3 fits an image in a square: give INPUT.MIN_SIZE_TEST and MAX_SIZE_TEST its side"
        )
    if not cfg.INPUT.MIN_SIZE_TRAIN:
        raise UserError("INPUT.MIN_SIZE_TRAIN needs at least one size")
    for side in (cfg.INPUT.MAX_SIZE_TEST, *cfg.INPUT.MIN_SIZE_TRAIN):
        if side <= 0 or side % STRIDES[-1]:
            raise UserError(f"YOLOv3's INPUT sizes must be multiples of {STRIDES[-1]}, which {side} is not")


def _are_anchors(anchors: Any) -> bool:
    try:
        shapes = torch.tensor(anchors)
    except (ValueError, TypeError):
        return False
    if shapes.shape != (ANCHORS_PER_CELL * len(STRIDES), 2):
        return False
    area_by_scale = shapes.prod(dim=1).view(len(STRIDES), -1).sum(dim=1)
    return bool(shapes.min() > 0 and shapes.max() > 1 and (area_by_scale.diff() >= 0).all())
