# Your own data on one GPU. docs/results.md has what each ingredient is worth.
_BASE_: ../Base-RCNN-FPN.yaml
MODEL:
  WEIGHTS: hf://facebook/detr-resnet-50  # trained on COCO; brings its own input format, mean, std and stride
  FPN:
    NORM: GN
  ROI_HEADS:
    JITTERED_PROPOSALS: 32
  ROI_BOX_HEAD:
    BBOX_REG_LOSS_TYPE: giou
    CLS_AGNOSTIC_BBOX_REG: true  # one regressor learns from the objects of every class
    POOLER_SAMPLING_RATIO: 2
  ROI_MASK_HEAD:
    POOLER_SAMPLING_RATIO: 2
DATASETS:
  TRAIN: []
  TEST: []
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: false  # they show the model what is not an object
GIOU:
  OPTIMIZER: adamw
  ADAM_BETA2: 0.95  # so that the first steps' large gradients are soon forgotten
  BACKBONE_LR_FACTOR: 0.15
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.0003
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 250
  STEPS: [3750, 4600]  # for WarmupMultiStepLR only
  MAX_ITER: 5000
  CHECKPOINT_PERIOD: 1000
TEST:
  EVAL_PERIOD: 500
