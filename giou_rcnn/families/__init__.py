"""What differs between detectors outside their models. Each family is a module here, listed in `FAMILIES`."""

from detectron2.config import CfgNode

from giou_rcnn.errors import UserError
from giou_rcnn.families.family import Family
from giou_rcnn.families.rcnn import RCNN
from giou_rcnn.families.rotated import ROTATED
from giou_rcnn.families.yolo import YOLO

FAMILIES: dict[str, Family] = {family.architecture: family for family in (RCNN, ROTATED, YOLO)}


def family_of(cfg: CfgNode) -> Family:
    if (name := cfg.MODEL.META_ARCHITECTURE) not in FAMILIES:
        raise UserError(f"MODEL.META_ARCHITECTURE {name} is not supported; it takes {' or '.join(FAMILIES)}")
    return FAMILIES[name]
