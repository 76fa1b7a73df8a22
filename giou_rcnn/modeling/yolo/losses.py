"""YOLOv3's losses: sums over an image, as in Darknet, and means over the batch."""

from dataclasses import dataclass

import torch
from detectron2.structures import Boxes, pairwise_iou
from detectron2.utils.events import get_event_storage
from torch import Tensor
from torch.nn import functional as F

from giou_rcnn.modeling.box_loss import BoxLoss
from giou_rcnn.modeling.overlap_log import log_overlaps
from giou_rcnn.modeling.yolo.anchors import Anchors, decode, encode
from giou_rcnn.modeling.yolo.head import CLASSES, DELTAS, OBJECTNESS
from giou_rcnn.ops import OVERLAP_LOSSES
from giou_rcnn.ops.overlap import Overlap

BOX_LOSS = BoxLoss(
    "MODEL.YOLO.BBOX_REG_LOSS_TYPE",
    "MODEL.YOLO.BBOX_REG_LOSS_WEIGHT",
    # Chosen on a validation split: see docs/yolo.md.
    own_weights={"mse": 1.0} | dict.fromkeys(OVERLAP_LOSSES, 3.0),
)


@dataclass(frozen=True)
class YOLOLosses:
    box_loss: str
    box_weight: float
    ignore_thresh: float

    def __call__(
        self, outputs: Tensor, anchors: Anchors, boxes: list[Tensor], classes: list[Tensor]
    ) -> dict[str, Tensor]:
        """`outputs` are the head's. `boxes` and `classes` list each image's objects."""
        images, count, _ = outputs.shape
        truth = torch.cat(boxes).to(outputs.dtype)
        anchor = anchors.best_for(truth)
        image = torch.cat([torch.full_like(own, index) for index, own in enumerate(classes)])
        row = image * count + anchor

        # Of several objects that want one anchor, the last has it, as in Darknet.
        order = torch.arange(len(row), device=row.device)
        owner = row.new_full((images * count,), -1).scatter_reduce_(0, row, order, "amax")
        owns, positive = owner[row] == order, (owner >= 0).view(images, count)

        chosen, table = outputs.flatten(0, 1).index_select(0, row), anchors.table[anchor]
        predicted = decode(chosen[:, DELTAS], table)
        log_overlaps("yolo", Overlap(predicted.detach(), truth), owns)
        get_event_storage().put_scalar("yolo/unassigned", (~owns).sum() / max(len(owns), 1))
        if self.box_loss == "mse":
            box_loss = _squared_error(chosen[:, DELTAS], table, truth, anchors.side)
        else:
            box_loss = OVERLAP_LOSSES[self.box_loss](predicted, truth)

        logits = chosen[:, CLASSES]
        one_hot = torch.zeros_like(logits).scatter_(1, torch.cat(classes)[:, None], 1)
        class_loss = F.binary_cross_entropy_with_logits(logits, one_hot, reduction="none").sum(dim=1)
        counted = positive | ~self._nearly_right(outputs.detach(), anchors, boxes)
        object_loss = F.binary_cross_entropy_with_logits(
            outputs[..., OBJECTNESS], positive.to(outputs.dtype), counted.to(outputs.dtype), reduction="sum"
        )
        return {
            "loss_box_reg": self.box_weight * (box_loss * owns).sum() / images,
            "loss_objectness": object_loss / images,
            "loss_cls": (class_loss * owns).sum() / images,
        }

    def _nearly_right(self, outputs: Tensor, anchors: Anchors, boxes: list[Tensor]) -> Tensor:
        """(images, anchors): whose boxes overlap some object too well to be punished as background."""
        predicted = decode(outputs[..., DELTAS], anchors.table)
        return torch.stack(
            [
                (pairwise_iou(Boxes(truth), Boxes(own)) > self.ignore_thresh).any(dim=0)
                for truth, own in zip(boxes, predicted, strict=True)
            ]
        )


def _squared_error(deltas: Tensor, anchors: Tensor, truth: Tensor, side: int) -> Tensor:
    """Halved, and scaled by 2 - w * h so that small objects weigh more."""
    predicted = torch.cat([deltas[:, :2].sigmoid(), deltas[:, 2:]], dim=1)
    scale = 2 - Boxes(truth).area() / side**2
    return scale * (predicted - encode(truth, anchors)).square().sum(dim=1) / 2
