"""Plug the project into Detectron2.

With DETECTRON2_ENV_MODULE set, importing Detectron2 calls `register`, possibly while one of our own
modules is half loaded.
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
    importlib.import_module("detectron2")  # before our modules, which would be half loaded if it calls back
    from giou_rcnn.plugin import compat, hub, zoo

    compat.install()
    hub.install()
    zoo.install()
    importlib.import_module("giou_rcnn.modeling")
