# The paper's model. Its VOC split and schedule were not released: these are Detectron2's.
_BASE_: ../COCO-Detection/faster_rcnn_R_50_FPN_smooth_l1_1x.yaml
MODEL:
  ROI_HEADS:
    NUM_CLASSES: 20
INPUT:
  MIN_SIZE_TRAIN: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]
DATASETS:
  TRAIN: [voc_2007_trainval, voc_2012_trainval]
  TEST: [voc_2007_test]
SOLVER:
  STEPS: [12000, 16000]
  MAX_ITER: 18000
  WARMUP_ITERS: 100
