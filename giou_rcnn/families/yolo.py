"""YOLOv3."""

from detectron2.config import CfgNode
from detectron2.data import transforms as T

from giou_rcnn.families.family import Family
from giou_rcnn.modeling.yolo.augmentation import training_augmentation
from giou_rcnn.modeling.yolo.losses import BOX_LOSS

# Darknet's for COCO: widths and heights in pixels of the input, three for each of the strides 8, 16 and 32.
_ANCHORS = (10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119), (116, 90), (156, 198), (373, 326)


class YOLOFamily(Family):
    name, architecture, box_loss = "YOLOv3", "YOLOv3", BOX_LOSS
    diverged_loss = 1e6  # its loss is a sum over an image's anchors and objects
    sgd_rate_per_image = 0.0005 / 8
    num_classes = "MODEL.YOLO.NUM_CLASSES"
    min_score = "MODEL.YOLO.SCORE_THRESH_TEST"
    own_settings = ("MODEL.YOLO.", "MODEL.DARKNET.", "INPUT.YOLO.")

    def recipe(self, with_masks: bool) -> str:
        return "yolov3_R_50_giou.yaml"

    def add_defaults(self, cfg: CfgNode) -> None:
        cfg.MODEL.DARKNET = CfgNode({"STEM_OUT_CHANNELS": 32, "NORM": "BN"})
        cfg.MODEL.YOLO = yolo = CfgNode()
        yolo.NUM_CLASSES = 80
        yolo.ANCHORS = [list(anchor) for anchor in _ANCHORS]
        yolo.CONV_DIMS = [128, 256, 512]
        yolo.NORM = "BN"
        yolo.BBOX_REG_LOSS_TYPE = "giou"
        yolo.BBOX_REG_LOSS_WEIGHT = None  # the loss's own
        yolo.IGNORE_THRESH = 0.7
        yolo.SCORE_THRESH_TEST = 0.005
        yolo.NMS_THRESH_TEST = 0.45
        cfg.INPUT.YOLO = CfgNode({"JITTER": 0.3, "HUE": 0.1, "SATURATION": 1.5, "EXPOSURE": 1.5})

    def augmentations(self, cfg: CfgNode) -> list[list[T.Augmentation]]:
        """One list for each size, since a batch's squares must be equal."""
        return [training_augmentation(cfg, side) for side in cfg.INPUT.MIN_SIZE_TRAIN]


YOLO = YOLOFamily()
