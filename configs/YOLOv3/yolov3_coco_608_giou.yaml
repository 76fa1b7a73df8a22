_BASE_: yolov3_coco_608_mse.yaml
MODEL:
  YOLO:
    BBOX_REG_LOSS_TYPE: giou
