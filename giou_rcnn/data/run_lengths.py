"""COCO's text coding of a mask's runs: signed 5-bit groups, each run stored as its change from two before."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.jit import compiled

_BEYOND_ANY_IMAGE = 1 << 40  # what a negative run counts as, so that its mask cannot pass for whole


def count_pixels(counts: Sequence[str | bytes]) -> NDArray[np.int64]:
    """(2, masks): the background and the foreground pixels of each."""
    texts = [text.encode() if isinstance(text, str) else text for text in counts]
    pixels = np.zeros((2, len(texts)), np.int64)
    ends = np.fromiter(map(len, texts), np.int64, len(texts)).cumsum()
    _count_pixels(np.frombuffer(b"".join(texts), np.uint8), ends, pixels)
    return pixels


@compiled
def _count_pixels(text: NDArray, ends: NDArray, pixels: NDArray) -> None:
    """Add up each mask's background and foreground runs. pycocotools offers only the second sum."""
    start = 0
    for mask in range(len(ends)):
        runs = value = shift = last = before_last = 0
        for position in range(start, ends[mask]):
            digit = text[position] - 48  # five bits of the value, and one that says more follow
            value |= (digit & 31) << shift
            shift += 5
            if not digit & 32:
                value -= (digit & 16) << (shift - 4)  # the top bit is the sign
                if runs > 2:
                    value += before_last
                pixels[runs & 1, mask] += value if value >= 0 else _BEYOND_ANY_IMAGE
                runs, before_last, last, value, shift = runs + 1, last, value, 0, 0
        start = ends[mask]
