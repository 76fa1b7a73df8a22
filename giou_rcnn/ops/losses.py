"""One minus each overlap measure, with torchvision's signature."""

from torch import Tensor

from giou_rcnn.ops.overlap import Overlap
from giou_rcnn.ops.rotated import RotatedOverlap


def _reduce(loss: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return loss
    if reduction == "sum":
        return loss.sum()
    if reduction == "mean":
        return loss.sum() / max(loss.numel(), 1)
    raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")


def iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none") -> Tensor:
    """1 - IoU, in [0, 1]. Disjoint boxes get no gradient."""
    return _reduce(1 - Overlap(boxes1, boxes2).iou(), reduction)


def giou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none") -> Tensor:
    """1 - GIoU, in [0, 2] (Rezatofighi et al., CVPR 2019)."""
    return _reduce(1 - Overlap(boxes1, boxes2).giou(), reduction)


def diou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none") -> Tensor:
    """1 - DIoU, in [0, 2] (Zheng et al., AAAI 2020)."""
    return _reduce(1 - Overlap(boxes1, boxes2).diou(), reduction)


def ciou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none") -> Tensor:
    """1 - CIoU, in [0, 2.5] (Zheng et al., AAAI 2020)."""
    return _reduce(1 - Overlap(boxes1, boxes2).ciou(), reduction)


def rotated_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none") -> Tensor:
    """1 - IoU of (cx, cy, w, h, degrees) boxes."""
    return _reduce(1 - RotatedOverlap(boxes1, boxes2).iou(), reduction)


def rotated_giou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none") -> Tensor:
    """1 - GIoU of (cx, cy, w, h, degrees) boxes, enclosed by their convex hull."""
    return _reduce(1 - RotatedOverlap(boxes1, boxes2).giou(), reduction)


OVERLAP_LOSSES = {"iou": iou_loss, "giou": giou_loss, "diou": diou_loss, "ciou": ciou_loss}
