"""The settings that need Detectron2's compiled extension, which our own installation lacks."""

import operator

from detectron2.config import CfgNode

from giou_rcnn.errors import UserError

_ROTATED = {
    "MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",
    "MODEL.PROPOSAL_GENERATOR.NAME": "RRPN",
    "MODEL.ROI_HEADS.NAME": "RROIHeads",
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated",
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE": "ROIAlignRotated",
    "MODEL.ROI_KEYPOINT_HEAD.POOLER_TYPE": "ROIAlignRotated",
}


def has_extension() -> bool:
    try:
        from detectron2 import _C
    except ImportError:  # upstream main runs without one that does not load
        return False
    return hasattr(_C, "deform_conv_forward")  # the stand-in that we install has no operations


def refuse_missing_extension(cfg: CfgNode, *, training: bool) -> None:
    """Else the first step would fail deep inside Detectron2."""
    if (setting := _setting_that_needs_extension(cfg, training)) and not has_extension():
        raise UserError(
            f"{setting} needs Detectron2's compiled extension, detectron2._C, which this environment lacks. "
            "Change the setting, or install giou-rcnn beside a Detectron2 that you have built from source."
        )


def _setting_that_needs_extension(cfg: CfgNode, training: bool) -> str | None:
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
