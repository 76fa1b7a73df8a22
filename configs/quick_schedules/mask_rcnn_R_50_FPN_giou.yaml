_BASE_: faster_rcnn_R_50_FPN_giou.yaml
MODEL:
  MASK_ON: true
  # Objects shrink with the image, so the anchors do too.
  ANCHOR_GENERATOR:
    SIZES: [[8, 16], [24, 32], [48, 64], [96, 128], [192, 256]]
  # At this image size the full mask head would cost more than the rest of the model.
  ROI_MASK_HEAD:
    NUM_CONV: 2
    CONV_DIM: 128
INPUT:
  MIN_SIZE_TRAIN: [256]
  MAX_SIZE_TRAIN: 352
  MIN_SIZE_TEST: 256
  MAX_SIZE_TEST: 352
SOLVER:
  WARMUP_ITERS: 37
  STEPS: [225, 276]
  MAX_ITER: 300
  CHECKPOINT_PERIOD: 100
