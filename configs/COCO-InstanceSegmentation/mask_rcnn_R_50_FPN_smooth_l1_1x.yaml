_BASE_: ../COCO-Detection/faster_rcnn_R_50_FPN_smooth_l1_1x.yaml
MODEL:
  MASK_ON: true
  ROI_MASK_HEAD:
    POOLER_TYPE: ROIAlign
    POOLER_SAMPLING_RATIO: 2
