_BASE_: faster_rcnn_R_50_FPN_giou.yaml
MODEL:
  MASK_ON: true
