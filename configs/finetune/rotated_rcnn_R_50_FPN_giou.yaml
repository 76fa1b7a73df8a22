_BASE_: faster_rcnn_R_50_FPN_giou.yaml
MODEL:
  META_ARCHITECTURE: RotatedRCNN
  ROI_BOX_HEAD:
    BBOX_REG_LOSS_TYPE: giou+l1  # docs/results.md has the study
