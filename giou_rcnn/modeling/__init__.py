"""The R-CNNs' second stages, and YOLOv3. Importing registers them."""

from giou_rcnn.modeling.rcnn.box_predictor import GIoUOutputLayers
from giou_rcnn.modeling.rcnn.roi_heads import GIoUCascadeROIHeads, GIoURes5ROIHeads, GIoUROIHeads
from giou_rcnn.modeling.rotated import RotatedRCNN
from giou_rcnn.modeling.yolo import YOLOv3
