# Your own data on one GPU: pass --train and --val. The paper's learning rate, scaled to a batch of 4.
_BASE_: ../Base-RCNN-FPN.yaml
MODEL:
  WEIGHTS: hf://timm/resnet50.tv_in1k  # brings its own input format, mean, std and stride
  ROI_BOX_HEAD:
    BBOX_REG_LOSS_TYPE: giou
    POOLER_SAMPLING_RATIO: 2
  ROI_MASK_HEAD:
    POOLER_SAMPLING_RATIO: 2
DATASETS:
  TRAIN: []
  TEST: []
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: false  # they show the model what is not an object
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.005
  WARMUP_ITERS: 200
  STEPS: [3750, 4600]
  MAX_ITER: 5000
  CHECKPOINT_PERIOD: 1000
TEST:
  EVAL_PERIOD: 500
