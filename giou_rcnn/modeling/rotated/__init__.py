"""Rotated R-CNN: the upright RPN and pooler, and a second stage that regresses rotated boxes."""

from giou_rcnn.modeling.rotated.detector import RotatedRCNN
