"""COCO's text coding of a mask's runs: signed 5-bit groups, each run stored as its change from two before."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.jit import compiled

_BEYOND_ANY_IMAGE = 1 << 40  # what a negative run counts as, so that its mask cannot pass for whole


def count_pixels(counts: Sequence[str | bytes]) -> NDArray[np.int64]:
    """(2, masks): the background and the foreground pixels of each."""
    texts = [text.encode() if isinstance(text, str) else text for text in counts]
    pixels, lengths = np.zeros((2, len(texts)), np.int64), np.fromiter(map(len, texts), np.int64, len(texts))
    _count_pixels(
        np.frombuffer(b"".join(texts), np.uint8),
        lengths.cumsum(),
        np.empty(lengths.max(initial=0), np.int64),
        pixels,
    )
    return pixels


def sample_mask(
    rle: dict[str, Any], rows: NDArray[np.int64], columns: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """`decode(rle)[rows][:, columns]`, without the whole mask."""
    text = np.frombuffer(rle["counts"].encode(), np.uint8)
    runs = np.empty(len(text), np.int64)
    ends = runs[: _decode(text, runs)].cumsum()
    return np.searchsorted(ends, columns[:, None] * rle["size"][0] + rows, "right").T % 2 == 1


@compiled
def _decode(text: NDArray, runs: NDArray) -> int:
    """Fill `runs`, and return their number. pycocotools keeps its own decoder to itself."""
    count = value = shift = 0
    for byte in text:
        digit = byte - 48  # five bits of the value, and one that says more follow
        value |= (digit & 31) << shift
        shift += 5
        if not digit & 32:
            value -= (digit & 16) << (shift - 4)  # the top bit is the sign
            runs[count] = value + runs[count - 2] if count > 2 else value
            count, value, shift = count + 1, 0, 0
    return count


@compiled
def _count_pixels(text: NDArray, ends: NDArray, runs: NDArray, pixels: NDArray) -> None:
    for mask in range(len(ends)):
        for run in range(_decode(text[ends[mask - 1] if mask else 0 : ends[mask]], runs)):
            pixels[run & 1, mask] += runs[run] if runs[run] >= 0 else _BEYOND_ANY_IMAGE
