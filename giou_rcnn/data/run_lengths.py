"""COCO's text coding of a mask's runs: signed 5-bit groups, each run stored as its change from two before."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.jit import compiled

_BEYOND_ANY_IMAGE = 1 << 40  # what a negative run counts as, so that its mask cannot pass for whole


class Runs:
    """Many masks' texts in one buffer. Pixels are numbered down each column in turn."""

    def __init__(self, counts: Sequence[str | bytes]) -> None:
        texts = [text.encode() if isinstance(text, str) else text for text in counts]
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        self._text, self._starts = np.frombuffer(b"".join(texts), np.uint8), np.r_[0, lengths.cumsum()]
        self._scratch = np.empty(lengths.max(initial=0), np.int64)
        measures = np.zeros((4, len(texts)), np.int64)
        _measure(self._text, self._starts, self._scratch, measures)
        # Counts of all pixels and of the object's, and the numbers between which the object's lie.
        self.pixels, self.areas, self.first, self.end = measures

    def shared(
        self, rows: NDArray[np.int64], other: "Runs", other_rows: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """The pixels that each pair has in common."""
        shared = np.zeros(len(rows), np.int64)
        own, theirs = (
            (self._text, self._starts, self._scratch),
            (other._text, other._starts, other._scratch.copy()),
        )
        _intersect(*own, rows, *theirs, other_rows, shared)
        return shared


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
def _measure(text: NDArray, starts: NDArray, runs: NDArray, measures: NDArray) -> None:
    for mask in range(len(starts) - 1):
        count, pixels, area, end = _decode(text[starts[mask] : starts[mask + 1]], runs), 0, 0, 0
        for run in range(count):
            pixels += runs[run] if runs[run] >= 0 else _BEYOND_ANY_IMAGE
            if run & 1:
                area, end = area + runs[run], pixels
        measures[0, mask], measures[1, mask] = pixels, area
        measures[2, mask], measures[3, mask] = runs[0] if area else end, end


@compiled
def _intersect(
    text: NDArray,
    starts: NDArray,
    runs: NDArray,
    rows: NDArray,
    other_text: NDArray,
    other_starts: NDArray,
    other_runs: NDArray,
    other_rows: NDArray,
    shared: NDArray,
) -> None:
    for pair in range(len(rows)):
        count = _decode(text[starts[rows[pair]] : starts[rows[pair] + 1]], runs)
        other = other_rows[pair]
        other_count = _decode(other_text[other_starts[other] : other_starts[other + 1]], other_runs)
        i = j = 0
        while i < count and j < other_count:
            step = min(runs[i], other_runs[j])
            shared[pair] += step * (i & j & 1)
            runs[i] -= step
            other_runs[j] -= step
            i, j = i + (runs[i] == 0), j + (other_runs[j] == 0)
