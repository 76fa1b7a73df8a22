"""Faster R-CNN with the rotated second stage."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import META_ARCH_REGISTRY, ROI_HEADS_REGISTRY, GeneralizedRCNN
from detectron2.structures import Boxes, ImageList, Instances, RotatedBoxes
from torch import Tensor

from giou_rcnn.modeling.rcnn.jitter import with_jittered_objects
from giou_rcnn.modeling.rcnn.roi_heads import GIoUROIHeads
from giou_rcnn.modeling.rotated.box_predictor import RotatedOutputLayers
from giou_rcnn.modeling.rotated.boxes import rescaled, upright_around
from giou_rcnn.modeling.rotated.coding import RotatedCoding


@ROI_HEADS_REGISTRY.register()
class GIoURotatedROIHeads(GIoUROIHeads):
    """Targets have `gt_rotated_boxes`. Proposals are matched to their upright `gt_boxes`."""

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        arguments = super().from_config(cfg, input_shape)
        coding = RotatedCoding(cfg.MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS)
        predictor = RotatedOutputLayers(cfg, arguments["box_head"].output_shape, box2box_transform=coding)
        return arguments | {"box_predictor": predictor}

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if targets is None or not self.training:
            return super().forward(images, features, proposals)
        proposals = with_jittered_objects(proposals, targets, self.jittered_proposals)
        sampled = self.label_and_sample_proposals(proposals, targets)
        for own in sampled:
            unused = own.proposal_boxes.tensor.new_ones(len(own), 5)  # for an image without objects
            own.gt_boxes = RotatedBoxes(own.get_fields().get("gt_rotated_boxes", unused))
        return sampled, self._forward_box(features, sampled)


@META_ARCH_REGISTRY.register()
class RotatedRCNN(GeneralizedRCNN):
    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """The architecture's name alone makes an R-CNN's config a rotated one."""
        own = cfg.clone()
        own.defrost()
        own.MODEL.ROI_HEADS.NAME = GIoURotatedROIHeads.__name__
        return super().from_config(own)

    def inference(
        self,
        batched_inputs: list[dict[str, Any]],
        detected_instances: None = None,
        do_postprocess: bool = True,
    ) -> list[Any]:
        found = super().inference(batched_inputs, detected_instances, do_postprocess=False)
        if not do_postprocess:
            return found
        return [
            {
                "instances": at_size(
                    own, each.get("height", own.image_size[0]), each.get("width", own.image_size[1])
                )
            }
            for own, each in zip(found, batched_inputs, strict=True)
        ]


def at_size(found: Instances, height: int, width: int) -> Instances:
    """Boxes are not clipped to the image, as rotated labels are not."""
    scale = torch.tensor([width / found.image_size[1], height / found.image_size[0]])
    boxes = rescaled(found.pred_rotated_boxes, scale.to(found.pred_rotated_boxes))
    changed = {"pred_rotated_boxes": boxes, "pred_boxes": Boxes(upright_around(boxes))}
    return Instances((height, width), **found.get_fields() | changed)
