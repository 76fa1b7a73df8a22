# YOLOv3 on the pretrained ResNet-50, with a narrower head, for a CPU in minutes: pass --train and --val.
_BASE_: ../finetune/yolov3_R_50_giou.yaml
MODEL:
  YOLO:
    CONV_DIMS: [64, 128, 256]
    # Darknet's anchors are clusters of COCO's boxes at a larger size. These span the small square evenly.
    ANCHORS: [[16, 16], [28, 28], [44, 44], [60, 60], [80, 80], [104, 104], [136, 136], [176, 176], [224, 224]]
INPUT:
  # Milder than Darknet's, which so few steps cannot learn through.
  YOLO: {JITTER: 0.1, HUE: 0.02, SATURATION: 1.2, EXPOSURE: 1.2}
  MIN_SIZE_TRAIN: [224, 256, 288]
  MIN_SIZE_TEST: 256
  MAX_SIZE_TEST: 256
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 2
  WARMUP_ITERS: 50
  STEPS: [375, 460]
  MAX_ITER: 500
  CHECKPOINT_PERIOD: 100
TEST:
  EVAL_PERIOD: 0
