"""Faster rewrites of stock Detectron2 modules that keep every parameter and state_dict key."""

from giou_rcnn.speed.baking import bake
from giou_rcnn.speed.optimizer import build_optimizer
from giou_rcnn.speed.process import tune_process
from giou_rcnn.speed.rewrites import REWRITES, accelerate

__all__ = ["REWRITES", "accelerate", "bake", "build_optimizer", "tune_process"]
