# Your own data on one GPU: pass --train and --val. The paper's learning rate, scaled to a batch of 4.
_BASE_: ../Base-RCNN-FPN.yaml
MODEL:
  WEIGHTS: hf://timm/resnet50.tv_in1k
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RESNETS:
    STRIDE_IN_1X1: false
  ROI_BOX_HEAD:
    BBOX_REG_LOSS_TYPE: giou
    POOLER_SAMPLING_RATIO: 2
  ROI_MASK_HEAD:
    POOLER_SAMPLING_RATIO: 2
INPUT:
  FORMAT: RGB
DATASETS:
  TRAIN: []
  TEST: []
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.005
  WARMUP_ITERS: 200
  STEPS: [3750, 4600]
  MAX_ITER: 5000
  CHECKPOINT_PERIOD: 1000
TEST:
  EVAL_PERIOD: 500
