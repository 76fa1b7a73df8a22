# For DOTA 1.0 cut into tiles of 1024 pixels: about 12 passes over 12,800 tiles. Name them with --train.
_BASE_: ../finetune/rotated_rcnn_R_50_FPN_giou.yaml
MODEL:
  RPN:
    PRE_NMS_TOPK_TEST: 2000
    POST_NMS_TOPK_TRAIN: 2000
    POST_NMS_TOPK_TEST: 2000
  ROI_HEADS:
    NMS_THRESH_TEST: 0.1  # seen from above, objects do not overlap
INPUT:
  MIN_SIZE_TRAIN: [1024]
  MAX_SIZE_TRAIN: 1024
  MIN_SIZE_TEST: 1024
  MAX_SIZE_TEST: 1024
  ROTATED:
    QUARTER_TURNS: true
SOLVER:
  MAX_ITER: 38400
  CHECKPOINT_PERIOD: 3200
TEST:
  DETECTIONS_PER_IMAGE: 2000
