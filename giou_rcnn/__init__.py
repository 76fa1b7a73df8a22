"""Faster and Mask R-CNN with the GIoU loss, on Detectron2."""
