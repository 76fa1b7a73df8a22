"""Training an R-CNN on parts of large images. Like stock's, it draws from NumPy's global generator."""

from collections.abc import Sequence

import numpy as np
from detectron2.data import transforms as T
from numpy.typing import NDArray

_AIMED = 0.8  # the share of windows that are placed over an object, since in a large image most would miss


class ResizedWindow(T.Augmentation):
    """Resize as stock does, and keep a part of the result that has at most `window` squared pixels."""

    def __init__(self, short_sides: Sequence[int], longest: int, window: int) -> None:
        self.short_sides, self.longest, self.window = short_sides, longest, window

    def get_transform(self, image: NDArray[np.uint8], boxes: NDArray[np.float64]) -> T.Transform:
        size = np.array(image.shape[:2])
        scale = min(np.random.choice(self.short_sides) / size.min(), self.longest / size.max())
        extent = (size * min(1, self.window / scale / size.prod() ** 0.5)).round().clip(min=1).astype(int)
        first, last = np.zeros(2), size - extent
        if len(boxes) and np.random.random() < _AIMED:
            box = boxes[np.random.randint(len(boxes))].reshape(2, 2)[:, ::-1]
            first, last = np.sort([box[1] - extent, box[0]], axis=0).clip(0, last)
        top, left = np.random.uniform(first, last).round().astype(int).tolist()
        (height, width), resized = extent.tolist(), (extent * scale).round().clip(min=1).astype(int).tolist()
        return T.TransformList(
            [T.CropTransform(left, top, width, height), T.ResizeTransform(height, width, *resized)]
        )
