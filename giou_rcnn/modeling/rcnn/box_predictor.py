"""Fast R-CNN's output layers, with the box loss of choice."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from detectron2.config import configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from fvcore.nn import smooth_l1_loss
from torch import Tensor

from giou_rcnn.errors import UserError
from giou_rcnn.modeling.box_loss import BoxLoss
from giou_rcnn.modeling.overlap_log import log_overlaps
from giou_rcnn.modeling.rcnn.box_deltas import box_deltas
from giou_rcnn.ops import OVERLAP_LOSSES, RotatedOverlap
from giou_rcnn.ops.overlap import Overlap

logger = logging.getLogger(__name__)

UPRIGHT_ONLY = "These heads regress upright boxes. For rotated ones, use a rotated_rcnn config."
_L1_SHARE = 0.05  # in a sum, so that L1 has half its usual weight when the overlap loss has its own

BOX_LOSS = BoxLoss(
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT",
    # The paper's. Detectron2's default of 1 is far too small for an overlap loss.
    own_weights={"smooth_l1": 1.0}
    | dict.fromkeys([*OVERLAP_LOSSES, *(f"{name}+l1" for name in OVERLAP_LOSSES)], 10.0),
)


class GIoUOutputLayers(FastRCNNOutputLayers):
    """`FastRCNNOutputLayers` with the same parameters and inference, and another `box_reg_loss`."""

    box_loss = BOX_LOSS
    overlap_of: type[Overlap | RotatedOverlap] = Overlap
    deltas_per_box = 4

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        box_reg_loss_type: str = "giou",
        loss_weight: float | Mapping[str, float | None] | None = None,
        **kwargs: Any,
    ) -> None:
        """As in stock, `loss_weight` is one number for both losses, or one for each by name."""
        if not isinstance(loss_weight, Mapping):
            loss_weight = dict.fromkeys(("loss_cls", "loss_box_reg"), loss_weight)
        weights = {name: weight for name, weight in loss_weight.items() if weight is not None}
        weights["loss_box_reg"] = self.box_loss.weight(box_reg_loss_type, weights.get("loss_box_reg"))
        super().__init__(input_shape, box_reg_loss_type=box_reg_loss_type, loss_weight=weights, **kwargs)
        if len(self.box2box_transform.weights) != self.deltas_per_box:
            raise UserError(UPRIGHT_ONLY)
        logger.info("Second-stage box loss: %s, weight %g", box_reg_loss_type, weights["loss_box_reg"])

    def unit_target(self, unit_box: Tensor) -> Tensor:
        return unit_box

    def target_deltas(self, proposal_boxes: Tensor, gt_boxes: Tensor) -> Tensor:
        return box_deltas(self.box2box_transform, proposal_boxes, gt_boxes)

    def box_reg_loss(
        self, proposal_boxes: Tensor, gt_boxes: Tensor, pred_deltas: Tensor, gt_classes: Tensor
    ) -> Tensor:
        """Boxes are (R, 4), deltas (R, 4) or (R, 4 * classes), and classes (R,), for R sampled RoIs."""
        foreground = (gt_classes >= 0) & (gt_classes < self.num_classes)
        if pred_deltas.shape[1] > self.deltas_per_box:
            own_class = gt_classes.clamp(0, self.num_classes - 1)[:, None, None]
            pred_deltas = pred_deltas.unflatten(1, (-1, self.deltas_per_box)).take_along_dim(
                own_class, dim=1
            )[:, 0]

        # Selecting the foreground would stall a GPU, so the other rows become a unit box that costs nothing.
        keep = foreground[:, None]
        unit_box = (torch.arange(4, device=gt_boxes.device) // 2).to(gt_boxes.dtype)
        proposal_boxes = proposal_boxes.where(keep, unit_box)
        gt_boxes = gt_boxes.where(keep, self.unit_target(unit_box))
        pred_deltas = pred_deltas.to(torch.promote_types(pred_deltas.dtype, torch.float32)).where(keep, 0)
        pred_boxes = self.box2box_transform.apply_deltas(pred_deltas, proposal_boxes)
        overlap = self.overlap_of(pred_boxes, gt_boxes)
        log_overlaps("fast_rcnn", overlap, foreground)

        if self.box_reg_loss_type == "smooth_l1":
            gt_deltas = self.target_deltas(proposal_boxes, gt_boxes)
            loss = smooth_l1_loss(pred_deltas, gt_deltas, self.smooth_l1_beta).sum(dim=1)
        else:
            measure, with_l1, _ = self.box_reg_loss_type.partition("+l1")
            loss = 1 - getattr(overlap, measure)()
            if with_l1:
                gt_deltas = self.target_deltas(proposal_boxes, gt_boxes)
                loss = loss + _L1_SHARE * (pred_deltas - gt_deltas).abs().sum(dim=1)
        # Over all sampled RoIs, as in the paper and in stock: an object then weighs the same in any batch.
        return (loss * foreground).sum() / max(len(gt_classes), 1)
