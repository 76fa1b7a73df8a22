"""What Detectron2, ours or a user's own, needs or lacks at run time. Upstream main also calls itself 0.6."""

import operator
import types
import warnings
from typing import TYPE_CHECKING

import numpy as np

from giou_rcnn.errors import UserError

if TYPE_CHECKING:  # importing Detectron2 may call `install`
    from detectron2.config import CfgNode

_ROTATED = {
    "MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",
    "MODEL.PROPOSAL_GENERATOR.NAME": "RRPN",
    "MODEL.ROI_HEADS.NAME": "RROIHeads",
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated",
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE": "ROIAlignRotated",
    "MODEL.ROI_KEYPOINT_HEAD.POOLER_TYPE": "ROIAlignRotated",
}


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


def has_extension() -> bool:
    try:
        from detectron2 import _C
    except ImportError:  # upstream main runs without one that does not load
        return False
    return hasattr(_C, "deform_conv_forward")  # the stand-in that we install has no operations


def refuse_missing_extension(cfg: "CfgNode", *, training: bool) -> None:
    """Else the first step would fail deep inside Detectron2."""
    if (setting := _setting_that_needs_extension(cfg, training)) and not has_extension():
        raise UserError(
            f"{setting} needs Detectron2's compiled extension, detectron2._C, which this environment lacks. "
            "Change the setting, or install giou-rcnn beside a Detectron2 that you have built from source."
        )


def _setting_that_needs_extension(cfg: "CfgNode", training: bool) -> str | None:
    for key, rotated in _ROTATED.items():
        if operator.attrgetter(key)(cfg) == rotated:
            return f"{key} {rotated}"
    resnets = cfg.MODEL.RESNETS
    stages = [stage for stage, deforms in enumerate(resnets.DEFORM_ON_PER_STAGE, start=2) if deforms]
    if not stages or cfg.MODEL.BACKBONE.NAME == "build_darknet53_backbone":
        return None
    # Detectron2 takes one case from torchvision: the forward pass on a CPU, unmodulated and in one group.
    if resnets.DEFORM_MODULATED:
        case = "with DEFORM_MODULATED"
    elif resnets.DEFORM_NUM_GROUPS != 1:
        case = f"with DEFORM_NUM_GROUPS {resnets.DEFORM_NUM_GROUPS}"
    elif training and max(stages) > cfg.MODEL.BACKBONE.FREEZE_AT:
        case = "in training"
    elif not cfg.MODEL.DEVICE.startswith("cpu"):
        case = "on any MODEL.DEVICE but cpu"
    else:
        return None
    return f"MODEL.RESNETS.DEFORM_ON_PER_STAGE {case}"
