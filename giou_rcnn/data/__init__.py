"""Labelled data: COCO and VOC files become one checked `Dataset`. Nothing here imports torch."""

from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.formats.records import from_records
from giou_rcnn.data.reading import read_dataset
