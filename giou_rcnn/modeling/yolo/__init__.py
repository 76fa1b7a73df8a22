"""YOLOv3 (Redmon and Farhadi, 2018). Importing registers the meta-architecture and its backbone."""

from giou_rcnn.modeling.yolo.darknet import DarkNet53
from giou_rcnn.modeling.yolo.detector import YOLOv3
