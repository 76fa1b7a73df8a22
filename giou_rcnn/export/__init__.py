"""A trained model as one ONNX file, checked against the live model."""

from giou_rcnn.export.exporter import Exporter
