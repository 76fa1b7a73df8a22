# Your own data on one GPU, with YOLOv3's head on the pretrained ResNet-50.
_BASE_: ../Base-YOLOv3.yaml
MODEL:
  WEIGHTS: hf://facebook/detr-resnet-50  # trained on COCO; brings its own input format, mean, std and stride
  # For other ResNet weights, Detectron2's defaults in place of Darknet's.
  PIXEL_MEAN: [103.53, 116.28, 123.675]
  PIXEL_STD: [1.0, 1.0, 1.0]
  BACKBONE:
    NAME: build_resnet_backbone
    FREEZE_AT: 2
  RESNETS:
    OUT_FEATURES: [res3, res4, res5]
  YOLO:
    IGNORE_THRESH: 0.5
INPUT:
  FORMAT: BGR
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: false  # they show the model what is not an object
GIOU:
  OPTIMIZER: adamw
  BACKBONE_LR_FACTOR: 0.05
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 200
  STEPS: [3750, 4600]  # for WarmupMultiStepLR only
  MAX_ITER: 5000
  CHECKPOINT_PERIOD: 1000
TEST:
  EVAL_PERIOD: 500
