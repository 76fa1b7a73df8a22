"""Log how well the trained boxes fit. Loss values cannot be compared between losses; these can."""

import torch
from detectron2.utils.events import get_event_storage
from torch import Tensor

from giou_rcnn.ops import Overlap, RotatedOverlap


@torch.no_grad()
def log_overlaps(head: str, overlap: Overlap | RotatedOverlap, foreground: Tensor) -> None:
    """`fg_disjoint` is the share of boxes that miss their target, where the IoU loss has no gradient."""
    share = foreground / foreground.sum().clamp(min=1)
    measures = torch.stack([overlap.iou(), overlap.giou(), overlap.iou() == 0])
    means = (measures * share).flatten(1).sum(1)
    for name, mean in zip(("fg_iou", "fg_giou", "fg_disjoint"), means, strict=True):
        get_event_storage().put_scalar(f"{head}/{name}", mean)
