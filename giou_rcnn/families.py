"""What differs between the detectors outside their models: where their settings are, and their box losses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from giou_rcnn.errors import UserError
from giou_rcnn.ops import OVERLAP_LOSSES


@dataclass(frozen=True)
class Family:
    name: str
    # Config keys.
    loss: str
    loss_weight: str
    num_classes: str
    min_score: str
    own_settings: tuple[str, ...]  # prefixes of the keys that no other family reads

    own_weights: Mapping[str, float]  # of each box loss; the paper's baseline comes first
    diverged_loss: float  # past this the weights are ruined, though still finite

    def box_loss_weight(self, loss: str, weight: float | None) -> float:
        """Check a choice of box loss, and return its weight: the loss's own if none is named."""
        if loss not in self.own_weights:
            raise UserError(f"Unknown box loss {loss!r}: {self.loss} is one of {', '.join(self.own_weights)}")
        if weight is None:
            return self.own_weights[loss]
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise UserError(f"{self.loss_weight} must be a number of 0 or more, not {weight!r}")
        return float(weight)


RCNN = Family(
    name="R-CNN",
    loss="MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE",
    loss_weight="MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT",
    num_classes="MODEL.ROI_HEADS.NUM_CLASSES",
    min_score="MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    own_settings=(
        "MODEL.ROI_",
        "MODEL.RPN.",
        "MODEL.FPN.",
        "MODEL.ANCHOR_GENERATOR.",
        "MODEL.PROPOSAL_GENERATOR.",
        "MODEL.MASK_ON",
        "INPUT.MAX_SIZE_TRAIN",
        "INPUT.MIN_SIZE_TRAIN_SAMPLING",
    ),
    # The paper's. Detectron2's default of 1 is far too small for an overlap loss.
    own_weights={"smooth_l1": 1.0} | dict.fromkeys(OVERLAP_LOSSES, 10.0),
    diverged_loss=1e4,  # a healthy loss is a few units
)

YOLO = Family(
    name="YOLOv3",
    loss="MODEL.YOLO.BBOX_REG_LOSS_TYPE",
    loss_weight="MODEL.YOLO.BBOX_REG_LOSS_WEIGHT",
    num_classes="MODEL.YOLO.NUM_CLASSES",
    min_score="MODEL.YOLO.SCORE_THRESH_TEST",
    own_settings=("MODEL.YOLO.", "MODEL.DARKNET.", "INPUT.YOLO."),
    # Chosen on a validation split: see docs/yolo.md.
    own_weights={"mse": 1.0} | dict.fromkeys(OVERLAP_LOSSES, 3.0),
    diverged_loss=1e6,  # its loss is a sum over an image's anchors and objects
)

# By MODEL.META_ARCHITECTURE.
FAMILIES = {"GeneralizedRCNN": RCNN, "YOLOv3": YOLO}


def family_of(cfg: Any) -> Family:
    return FAMILIES.get(cfg.MODEL.META_ARCHITECTURE, RCNN)
