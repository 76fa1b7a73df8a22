"""Plug the project into Detectron2.

With DETECTRON2_ENV_MODULE set, importing Detectron2 calls `register`, possibly while one of our own
modules is half loaded. So the modules used here import Detectron2 inside their functions only.
"""

import functools
import importlib
import importlib.util

from giou_rcnn.errors import UserError


@functools.cache
def register() -> None:
    """Add the ROI heads, YOLOv3, the `GIoU/` zoo configs and `hf://` weights. A second call does nothing."""
    if importlib.util.find_spec("detectron2") is None:
        raise UserError(
            "Detectron2 is not installed, and it is not on PyPI. Run `giou-rcnn install-detectron2`."
        )
    from giou_rcnn import compat, hub, model_zoo

    compat.install()
    hub.install()
    model_zoo.install()
    importlib.import_module("giou_rcnn.modeling")
