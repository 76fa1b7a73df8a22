"""Stock's ROI heads with `GIoUOutputLayers`. Box predictors have no registry, so the head selects one."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.roi_heads import FastRCNNOutputLayers, Res5ROIHeads, StandardROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.structures import Instances

from giou_rcnn.errors import UserError
from giou_rcnn.modeling import pretrained
from giou_rcnn.modeling.extension import refuse_missing_extension
from giou_rcnn.modeling.rcnn.box_predictor import UPRIGHT_ONLY, GIoUOutputLayers
from giou_rcnn.modeling.rcnn.jitter import with_jittered_objects


def _refuse_unfit(cfg: CfgNode) -> None:
    parts = (
        cfg.MODEL.ROI_BOX_HEAD.POOLER_TYPE,
        cfg.MODEL.ANCHOR_GENERATOR.NAME,
        cfg.MODEL.PROPOSAL_GENERATOR.NAME,
    )
    if any("Rotated" in name or name == "RRPN" for name in parts):
        raise UserError(UPRIGHT_ONLY)
    refuse_missing_extension(cfg, training=False)  # a head cannot tell whether it will be trained
    if unmet := pretrained.unmet_settings(cfg):
        raise UserError(f"{cfg.MODEL.WEIGHTS} needs {unmet}. Call cfg.freeze() first, which sets them.")


def _replace_predictor(cfg: CfgNode, stock: FastRCNNOutputLayers) -> GIoUOutputLayers:
    # Same initial weights and same random stream afterwards, so that a seed means what it does in stock.
    with torch.random.fork_rng(devices=[]):
        shape = ShapeSpec(channels=stock.cls_score.in_features)
        predictor = GIoUOutputLayers(cfg, shape, box2box_transform=stock.box2box_transform)
    predictor.load_state_dict(stock.state_dict())
    return predictor


class _WithGIoUPredictor:
    training: bool
    jittered_proposals = 0

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        if isinstance(cfg := next(iter(arguments), named.get("cfg")), CfgNode):
            self.jittered_proposals = cfg.MODEL.ROI_HEADS.get(
                "JITTERED_PROPOSALS", 0
            )  # stock's config has none

    def forward(self, images: Any, features: Any, proposals: list[Instances], targets: Any = None) -> Any:
        if self.training:
            proposals = with_jittered_objects(proposals, targets, self.jittered_proposals)
        return super().forward(images, features, proposals, targets)  # type: ignore[misc]

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        _refuse_unfit(cfg)
        arguments = super().from_config(cfg, input_shape)  # type: ignore[misc]
        if "box_predictors" in arguments:
            arguments["box_predictors"] = [_replace_predictor(cfg, p) for p in arguments["box_predictors"]]
        else:
            arguments["box_predictor"] = _replace_predictor(cfg, arguments["box_predictor"])
        return arguments


@ROI_HEADS_REGISTRY.register()
class GIoUROIHeads(_WithGIoUPredictor, StandardROIHeads):
    """For FPN and DC5 models."""


@ROI_HEADS_REGISTRY.register()
class GIoURes5ROIHeads(_WithGIoUPredictor, Res5ROIHeads):
    """For C4 models."""


@ROI_HEADS_REGISTRY.register()
class GIoUCascadeROIHeads(_WithGIoUPredictor, CascadeROIHeads):
    """For Cascade R-CNN: every stage uses the chosen loss."""
