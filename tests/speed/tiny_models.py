"""Narrow stock R-CNN models, and batches for them."""

import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances, PolygonMasks

CONFIGS = {
    "faster": "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml",
    "mask": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
    "detectron1": "Detectron1-Comparisons/mask_rcnn_R_50_FPN_noaug_1x.yaml",
    "cascade": "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml",
    "c4": "COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x.yaml",
    "dilated": "COCO-Detection/faster_rcnn_R_50_DC5_1x.yaml",
    "group_norm": "Misc/mask_rcnn_R_50_FPN_3x_gn.yaml",
}
NARROW = {
    "DEVICE": "cpu",
    "PIXEL_STD": [57.0, 57.0, 57.0],
    "RESNETS.STEM_OUT_CHANNELS": 4,
    "RESNETS.WIDTH_PER_GROUP": 4,
    "RESNETS.RES2_OUT_CHANNELS": 8,
    "FPN.OUT_CHANNELS": 32,
    "RPN.BATCH_SIZE_PER_IMAGE": 64,
    "RPN.PRE_NMS_TOPK_TRAIN": 60,
    "RPN.POST_NMS_TOPK_TRAIN": 40,
    "RPN.PRE_NMS_TOPK_TEST": 40,
    "RPN.POST_NMS_TOPK_TEST": 20,
    "ROI_HEADS.NUM_CLASSES": 3,
    "ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "ROI_BOX_HEAD.FC_DIM": 16,
    "ROI_BOX_HEAD.CONV_DIM": 32,
    "ROI_MASK_HEAD.CONV_DIM": 32,
}


def tiny_config(name, **overrides):
    cfg = model_zoo.get_config(CONFIGS[name])
    cfg.MODEL.RESNETS.NORM = "FrozenBN"
    for key, value in (NARROW | overrides).items():
        cfg.merge_from_list([f"MODEL.{key}", value])
    return cfg


def tiny_model(name, dtype=torch.float64, **overrides):
    torch.manual_seed(0)
    model = build_model(tiny_config(name, **overrides))
    # Stock starts biases at 0 and norms at the identity, which would hide a rewrite that drops them.
    for module in model.modules():
        if isinstance(module, FrozenBatchNorm2d):
            module.weight.uniform_(0.4, 0.9)
            module.running_var.uniform_(0.8, 1.5)
            module.running_mean.normal_(0, 0.1)
        if getattr(module, "bias", None) is not None:
            module.bias.data.normal_(0.02, 0.05)
    return model.to(dtype)


def tiny_image(height, width, boxes, seed=0):
    instances = Instances((height, width))
    instances.gt_boxes = Boxes(torch.tensor(boxes, dtype=torch.float32).view(-1, 4))
    instances.gt_classes = torch.arange(len(boxes)) % 3
    instances.gt_masks = PolygonMasks([[np.array([a, b, c, b, c, d], float)] for a, b, c, d in boxes])
    generator = torch.Generator().manual_seed(seed)
    return {"image": torch.rand(3, height, width, generator=generator) * 255, "instances": instances}


def tiny_batch():
    """Odd sizes, objects on the border, and an image without objects."""
    return [
        tiny_image(91, 125, [[0, 0, 41, 33], [60, 30, 125, 91], [20, 40, 52, 77], [1, 2, 124, 90]]),
        tiny_image(67, 53, [], seed=1),
        tiny_image(77, 99, [[30, 5, 70, 77]], seed=2),
    ]
