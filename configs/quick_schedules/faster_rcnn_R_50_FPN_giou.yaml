# The whole ResNet-50 model on small images, for a CPU in minutes: pass --train and --val.
_BASE_: ../finetune/faster_rcnn_R_50_FPN_giou.yaml
MODEL:
  RPN:
    POST_NMS_TOPK_TEST: 300
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 128
INPUT:
  MIN_SIZE_TRAIN: [240]
  MAX_SIZE_TRAIN: 320
  MIN_SIZE_TEST: 240
  MAX_SIZE_TEST: 320
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.01
  # That is four times the linear rule's rate, and diverges on ordinary photos unless it is clipped.
  CLIP_GRADIENTS:
    ENABLED: true
    CLIP_TYPE: norm
    CLIP_VALUE: 1.0
  WARMUP_ITERS: 37
  STEPS: [338, 414]
  MAX_ITER: 450
  CHECKPOINT_PERIOD: 150
TEST:
  EVAL_PERIOD: 0
