"""Faster and Mask R-CNN."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import detection_utils
from detectron2.data import transforms as T
from detectron2.structures import Instances

from giou_rcnn.families.family import Family
from giou_rcnn.modeling.rcnn.augmentation import ResizedWindow
from giou_rcnn.modeling.rcnn.box_masks import BoxMasks
from giou_rcnn.modeling.rcnn.box_predictor import BOX_LOSS

_BETA = "MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA"


class RCNNFamily(Family):
    name, architecture, box_loss = "R-CNN", "GeneralizedRCNN", BOX_LOSS
    diverged_loss = 1e4  # a healthy loss is a few units
    sgd_rate_per_image = 0.02 / 16
    num_classes = "MODEL.ROI_HEADS.NUM_CLASSES"
    min_score = "MODEL.ROI_HEADS.SCORE_THRESH_TEST"
    own_settings: tuple[str, ...] = (
        "MODEL.ROI_",
        "MODEL.RPN.",
        "MODEL.FPN.",
        "MODEL.ANCHOR_GENERATOR.",
        "MODEL.PROPOSAL_GENERATOR.",
        "MODEL.MASK_ON",
        "INPUT.RCNN.",
        "INPUT.MAX_SIZE_TRAIN",
        "INPUT.MIN_SIZE_TRAIN_SAMPLING",
    )

    def recipe(self, with_masks: bool) -> str:
        return f"{'mask' if with_masks else 'faster'}_rcnn_R_50_FPN_giou.yaml"

    def add_defaults(self, cfg: CfgNode) -> None:
        cfg.MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT = None  # the loss's own
        cfg.MODEL.ROI_HEADS.JITTERED_PROPOSALS = 0  # for each training image; only the GIoU heads add them
        cfg.INPUT.RCNN = CfgNode({"WINDOW": 0})  # the side of a square that limits the training images' area

    def augmentations(self, cfg: CfgNode) -> list[list[T.Augmentation]]:
        resize, *flips = detection_utils.build_augmentation(cfg, is_train=True)
        if window := cfg.INPUT.RCNN.WINDOW:
            resize = ResizedWindow(cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN, window)
        return [[resize, *flips]]

    def decode(self, found: Instances, height: int, width: int) -> Instances:
        if not found.has("pred_masks"):
            return super().decode(found, height, width)
        # Under another name, or stock would paste every mask at the image's full size.
        found.small_masks = found.get_fields().pop("pred_masks")
        found = super().decode(found, height, width)
        found.pred_masks = BoxMasks(
            found.get_fields().pop("small_masks"), found.pred_boxes.tensor, height, width
        )
        return found

    def allow_detections(self, cfg: CfgNode, count: int) -> None:
        super().allow_detections(cfg, count)
        for key in ("PRE_NMS_TOPK_TEST", "POST_NMS_TOPK_TEST"):
            cfg.MODEL.RPN[key] = max(cfg.MODEL.RPN[key], 3 * count)  # several proposals land on each object

    def refusal(self, cfg: CfgNode) -> str | None:
        heads = cfg.MODEL.ROI_HEADS.NAME
        loss = cfg.MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE
        if (loss == "iou" or "+" in loss) and not heads.startswith("GIoU"):
            return f"{heads} has no {loss} loss: set MODEL.ROI_HEADS.NAME GIoUROIHeads"
        return None

    def study_losses(self) -> dict[str, dict[str, Any]]:
        # Detectron2's default baseline and the paper's are one loss with two betas.
        betas = {"smooth_l1": 1.0, "l1": 0.0}
        baselines = {name: {BOX_LOSS.key: "smooth_l1", _BETA: beta} for name, beta in betas.items()}
        return super().study_losses() | baselines

    def title(self, settings: Mapping[str, Any]) -> str:
        return "Mask R-CNN" if settings["MODEL.MASK_ON"] else "Faster R-CNN"


RCNN = RCNNFamily()
