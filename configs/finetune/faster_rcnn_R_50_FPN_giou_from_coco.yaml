# Starts from Detectron2's whole COCO detector, so only the layers for each class are new.
_BASE_: faster_rcnn_R_50_FPN_giou.yaml
MODEL:
  WEIGHTS: detectron2://COCO-Detection/faster_rcnn_R_50_FPN_3x/137849458/model_final_280758.pkl
  FPN:
    NORM: ""
SOLVER:
  BASE_LR: 0.0001  # the pyramid and the heads are trained already
