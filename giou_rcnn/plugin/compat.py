"""What Detectron2, ours or a user's own, needs at run time. Upstream main also calls itself 0.6."""

import types
import warnings

import numpy as np


def install() -> None:
    warnings.filterwarnings("ignore", message="pkg_resources is deprecated|torch.meshgrid: in an upcoming")

    from detectron2.data.datasets import pascal_voc
    from detectron2.utils.file_io import PathManager
    from iopath.common.file_io import g_pathmgr

    # iopath's telemetry has no receiver outside Meta, and logs a traceback.
    PathManager.set_logging(False)
    g_pathmgr.set_logging(False)

    # The 0.6 VOC loader asks for np.str. Only that module sees the alias.
    pascal_voc.np = types.SimpleNamespace(**vars(np) | {"str": str})
