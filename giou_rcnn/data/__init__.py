"""Labelled data: COCO and VOC files become one checked `Dataset`. Nothing here imports torch."""
