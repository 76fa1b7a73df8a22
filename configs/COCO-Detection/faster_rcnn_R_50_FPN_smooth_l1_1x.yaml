# The paper's baseline. It was trained in Detectron 1, hence these betas, this RoIAlign and one scale.
_BASE_: ../Base-RCNN-FPN.yaml
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-50.pkl
  RPN:
    SMOOTH_L1_BETA: 0.1111
  ROI_BOX_HEAD:
    BBOX_REG_LOSS_TYPE: smooth_l1
    SMOOTH_L1_BETA: 1.0
    POOLER_TYPE: ROIAlign
    POOLER_SAMPLING_RATIO: 2
INPUT:
  MIN_SIZE_TRAIN: [800]
