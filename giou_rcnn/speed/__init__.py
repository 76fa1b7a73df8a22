"""Faster rewrites of stock Detectron2 modules that keep every parameter and state_dict key."""

from giou_rcnn.speed.folded_weights import fold_for_good
from giou_rcnn.speed.optimizer import build_optimizer
from giou_rcnn.speed.process import tune_process
from giou_rcnn.speed.rewrites import REWRITES, accelerate
