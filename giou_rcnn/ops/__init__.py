"""Box overlaps and their losses, in plain torch. Upright boxes are (x1, y1, x2, y2)."""

from giou_rcnn.ops.losses import (
    OVERLAP_LOSSES,
    ciou_loss,
    diou_loss,
    giou_loss,
    iou_loss,
    rotated_giou_loss,
    rotated_iou_loss,
)
from giou_rcnn.ops.overlap import Overlap, pairwise_giou, pairwise_iou
from giou_rcnn.ops.rotated import RotatedOverlap, pairwise_rotated_giou, pairwise_rotated_iou
