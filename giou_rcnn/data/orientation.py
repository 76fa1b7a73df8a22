"""EXIF's eight orientations. They are only ever read: writing a tag back fails on many cameras' files."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# From the stored pixels to the upright ones: swap the axes, then reverse the rows, then the columns.
_STEPS = {1: "", 2: "c", 3: "rc", 4: "r", 5: "s", 6: "sc", 7: "src", 8: "sr"}


def _reversed(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    return np.flip(pixels, tuple(axis for axis, step in enumerate("rc") if step in _STEPS[orientation]))


def as_upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    return _reversed(pixels.swapaxes(0, 1) if "s" in _STEPS[orientation] else pixels, orientation)


def as_stored(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    pixels = _reversed(pixels, orientation)
    return pixels.swapaxes(0, 1) if "s" in _STEPS[orientation] else pixels


def stored_box(box: Sequence[float], orientation: int, stored_height: int, stored_width: int) -> Any:
    """An upright x, y, width, height in the stored pixels, for an orientation that swaps the axes."""
    x, y, width, height = box
    x = stored_height - x - width if "c" in _STEPS[orientation] else x
    y = stored_width - y - height if "r" in _STEPS[orientation] else y
    return y, x, height, width


def stored_rotated_box(box: Sequence[float], orientation: int, stored_height: int, stored_width: int) -> Any:
    """The same for a rotated box. Swapping the axes mirrors its angle, and so does each reversal."""
    x, y, *_ = stored_box((*box[:2], 0, 0), orientation, stored_height, stored_width)
    return x, y, box[3], box[2], box[4] * (-1) ** len(_STEPS[orientation])
