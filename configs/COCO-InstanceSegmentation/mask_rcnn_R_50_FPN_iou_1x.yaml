_BASE_: mask_rcnn_R_50_FPN_smooth_l1_1x.yaml
MODEL:
  ROI_BOX_HEAD:
    BBOX_REG_LOSS_TYPE: iou
