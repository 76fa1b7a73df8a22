"""Darknet's training augmentation. Like stock's, it draws from NumPy's global generator."""

from functools import partial

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from numpy.typing import NDArray
from PIL import Image

from giou_rcnn.modeling.yolo.detector import GREY

Pixels = NDArray[np.uint8]


def training_augmentation(cfg: CfgNode, side: int) -> list[T.Augmentation]:
    """From an RGB image to a square of the given side."""
    options, flip = cfg.INPUT.YOLO, cfg.INPUT.RANDOM_FLIP
    flips = (
        [] if flip == "none" else [T.RandomFlip(horizontal=flip == "horizontal", vertical=flip == "vertical")]
    )
    return [
        JitteredFit(side, options.JITTER),
        RandomHSV(options.HUE, options.SATURATION, options.EXPOSURE),
        *flips,
        RandomPlacement(side),
    ]


class JitteredFit(T.Augmentation):
    """Stretch each edge by up to `jitter` of its length, and make the longer one `side`."""

    def __init__(self, side: int, jitter: float) -> None:
        self.side, self.jitter = side, jitter

    def get_transform(self, image: Pixels) -> T.Transform:
        stretched = np.array(image.shape[:2]) * np.random.uniform(1 - self.jitter, 1 + self.jitter, 2)
        size = (stretched * self.side / stretched.max()).round().clip(min=1).astype(int)
        return T.ResizeTransform(*image.shape[:2], *size.tolist())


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


class RandomPlacement(T.Augmentation):
    """Put the image anywhere on a grey square."""

    def __init__(self, side: int) -> None:
        self.side = side

    def get_transform(self, image: Pixels) -> T.Transform:
        rows, columns = self.side - image.shape[0], self.side - image.shape[1]
        top, left = np.random.randint([rows + 1, columns + 1]).tolist()
        height, width = image.shape[:2]
        return _Padding(left, top, columns - left, rows - top, width, height, pad_value=round(GREY))


class _Padding(T.PadTransform):
    def apply_box(self, box: NDArray[np.floating]) -> NDArray[np.floating]:
        """Clipped first, or what a crop or the image's edge cut off would lie on the grey as a target."""
        return super().apply_box(np.clip(box, 0, [self.orig_w, self.orig_h] * 2))
