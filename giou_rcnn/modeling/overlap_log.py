"""Log how well the trained boxes fit. Loss values cannot be compared between losses; these can."""

from detectron2.utils.events import get_event_storage
from torch import Tensor

from giou_rcnn.ops import Overlap


def log_overlaps(head: str, pred_boxes: Tensor, gt_boxes: Tensor, foreground: Tensor) -> None:
    overlap = Overlap(pred_boxes, gt_boxes)
    share = foreground / foreground.sum().clamp(min=1)
    storage = get_event_storage()
    storage.put_scalar(f"{head}/fg_iou", (overlap.iou() * share).sum())
    storage.put_scalar(f"{head}/fg_giou", (overlap.giou() * share).sum())
