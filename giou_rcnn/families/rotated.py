"""Rotated R-CNN."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.structures import Instances

from giou_rcnn.data.rotation import smallest_rectangles
from giou_rcnn.families.rcnn import RCNNFamily
from giou_rcnn.modeling.rotated.augmentation import RandomQuarterTurns
from giou_rcnn.modeling.rotated.box_predictor import BOX_LOSS
from giou_rcnn.modeling.rotated.detector import at_size

_LEAST_SIDE = 0.5  # pixels; a target's logarithm must be finite


class RotatedFamily(RCNNFamily):
    name, architecture, box_loss = "Rotated R-CNN", "RotatedRCNN", BOX_LOSS
    is_rotated = True
    own_settings = (*RCNNFamily.own_settings, "INPUT.ROTATED.")

    def recipe(self, with_masks: bool) -> str:
        return "rotated_rcnn_R_50_FPN_giou.yaml"

    def add_defaults(self, cfg: CfgNode) -> None:
        cfg.INPUT.ROTATED = CfgNode({"QUARTER_TURNS": False})

    def augmentations(self, cfg: CfgNode) -> list[list[T.Augmentation]]:
        turns = [RandomQuarterTurns()] * cfg.INPUT.ROTATED.QUARTER_TURNS
        return [steps + turns for steps in super().augmentations(cfg)]

    def targets(
        self, annotations: list[dict[str, Any]], size: tuple[int, ...], mask_format: str
    ) -> Instances:
        targets = super().targets(annotations, size, mask_format)
        boxes = smallest_rectangles(np.reshape([each["corners"] for each in annotations], (-1, 4, 2)))
        boxes[:, 2:4] = boxes[:, 2:4].clip(min=_LEAST_SIDE)
        targets.gt_rotated_boxes = torch.from_numpy(boxes).float()
        return targets

    def decode(self, found: Instances, height: int, width: int) -> Instances:
        return at_size(found, height, width)

    def refusal(self, cfg: CfgNode) -> str | None:
        if cfg.MODEL.MASK_ON:
            return f"{self.name} finds no masks: set MODEL.MASK_ON False, or use a mask_rcnn config"
        if cfg.MODEL.ROI_HEADS.NAME != "GIoUROIHeads" or cfg.MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES:
            return f"{self.name} needs MODEL.ROI_HEADS.NAME GIoUROIHeads, without TRAIN_ON_PRED_BOXES"
        return None

    def title(self, settings: Mapping[str, Any]) -> str:
        return self.name


ROTATED = RotatedFamily()
