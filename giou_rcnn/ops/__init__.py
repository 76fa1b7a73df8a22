"""Box overlaps and their losses, in plain torch. Boxes are (x1, y1, x2, y2)."""

from giou_rcnn.ops.losses import OVERLAP_LOSSES, ciou_loss, diou_loss, giou_loss, iou_loss
from giou_rcnn.ops.overlap import Overlap, pairwise_giou, pairwise_iou
