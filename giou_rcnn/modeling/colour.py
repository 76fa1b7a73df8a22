"""Colour augmentation, as Darknet does it."""

from functools import partial

import numpy as np
from detectron2.data import transforms as T
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[np.uint8]


class RandomHSV(T.Augmentation):
    """Turn the hue by up to `hue` of a circle, and multiply or divide the others by up to their factors."""

    def __init__(self, hue: float, saturation: float, exposure: float) -> None:
        self.hue, self.saturation, self.exposure = hue, saturation, exposure

    def get_transform(self, image: Pixels) -> T.Transform:
        if (self.hue, self.saturation, self.exposure) == (0, 1, 1):
            return T.NoOpTransform()  # the way through 8-bit HSV alone would round the colours
        levels = np.arange(256)
        turned = (levels + round(255 * np.random.uniform(-self.hue, self.hue))) % 255
        factors = np.random.uniform(1, [self.saturation, self.exposure]) ** np.random.choice([-1, 1], 2)
        scaled = (factors[:, None] * levels).round().clip(max=255).astype(int)
        return T.ColorTransform(partial(_look_up_in_hsv, table=[*turned.tolist(), *scaled.ravel().tolist()]))


def _look_up_in_hsv(rgb: Pixels, table: list[int]) -> Pixels:
    return np.asarray(Image.fromarray(rgb).convert("HSV").point(table).convert("RGB"))
