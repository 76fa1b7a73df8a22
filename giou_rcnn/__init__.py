"""Faster and Mask R-CNN with the GIoU loss, on Detectron2.

Importing this package loads neither torch nor Detectron2: each public name is imported on first use.
"""

import importlib
from typing import Any

from giou_rcnn.plugin.registration import register

__all__ = [
    "Predictor",
    "accelerate",
    "add_giou_config",
    "load_config",
    "register",
    "setup_environment",
    "train",
]

# What Detectron2 calls when DETECTRON2_ENV_MODULE=giou_rcnn.
setup_environment = register

_HOMES = {
    "Predictor": "giou_rcnn.predict.predictor",
    "accelerate": "giou_rcnn.speed",
    "add_giou_config": "giou_rcnn.config.defaults",
    "load_config": "giou_rcnn.config.files",
    "train": "giou_rcnn.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'giou_rcnn' has no attribute {name!r}")
    register()
    return getattr(importlib.import_module(_HOMES[name]), name)
