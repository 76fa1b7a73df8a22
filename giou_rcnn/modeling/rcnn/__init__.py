"""Faster and Mask R-CNN: the second stage's box predictor, and the ROI heads that select it."""
