_BASE_: yolov3_voc_416_mse.yaml
MODEL:
  YOLO:
    BBOX_REG_LOSS_TYPE: giou
