"""The second stage's box predictor and the ROI heads that select it. Importing registers the heads."""

from giou_rcnn.modeling.box_predictor import GIoUOutputLayers
from giou_rcnn.modeling.roi_heads import GIoUCascadeROIHeads, GIoURes5ROIHeads, GIoUROIHeads

__all__ = ["GIoUCascadeROIHeads", "GIoUOutputLayers", "GIoUROIHeads", "GIoURes5ROIHeads"]
