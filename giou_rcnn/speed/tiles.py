"""Multiply small square tiles of pixels by a matrix on both sides, as each of Winograd's transforms does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from giou_rcnn.speed.loops import in_parallel, narrow, per_channel, precise_type, tensor_loop, widen

SIDE = 6
OUTSIDE = -1

Tiles = NDArray[np.int32]  # (T, side, side): each pixel's row in a table, or OUTSIDE


def transform(
    matrix: NDArray[np.float64],
    source: Tensor,
    source_tiles: Tiles,
    target: Tensor,
    target_tiles: Tiles,
    shift: Tensor | None = None,
    relu: bool = False,
) -> None:
    """target tile = matrix @ source tile @ matrix.T + shift, for each channel of two (rows, C) tables.

    A pixel that is OUTSIDE reads as zero, and is not written. The sums are in at least fp32.
    """
    padded = np.zeros((SIDE, SIDE), precise_type(source))
    padded[: len(matrix), : matrix.shape[1]] = matrix
    shifts = per_channel(shift, source, 0, source.shape[1])
    tiles = np.ascontiguousarray(source_tiles), np.ascontiguousarray(target_tiles)
    in_parallel(_transform, len(source_tiles), padded, source.contiguous(), target, *tiles, shifts, relu)


@tensor_loop
def _transform(
    matrix: Any,
    source: Any,
    target: Any,
    source_tiles: Tiles,
    target_tiles: Tiles,
    shift: Any,
    relu: bool,
    start: int,
    stop: int,
) -> None:
    inputs, outputs, channels = source_tiles.shape[1], target_tiles.shape[1], source.shape[1]
    zeros, half_done = np.zeros(channels, source.dtype), np.zeros((SIDE, SIDE, channels), matrix.dtype)
    floor = np.float32(0 if relu else -np.inf)
    # Each sum is written out and the channels are innermost, so that it compiles to vector instructions.
    for tile in range(start, stop):
        for column in range(inputs):
            rows = source_tiles[tile, :, column]
            p0 = source[rows[0]] if rows[0] != OUTSIDE else zeros
            p1 = source[rows[1]] if rows[1] != OUTSIDE else zeros
            p2 = source[rows[2]] if rows[2] != OUTSIDE else zeros
            p3 = source[rows[3]] if inputs > 3 and rows[3] != OUTSIDE else zeros
            p4 = source[rows[4]] if inputs > 4 and rows[4] != OUTSIDE else zeros
            p5 = source[rows[5]] if inputs > 5 and rows[5] != OUTSIDE else zeros
            for row in range(outputs):
                m0, m1, m2, m3, m4, m5 = matrix[row]
                for c in range(channels):
                    upper = m0 * widen(p0[c]) + m1 * widen(p1[c]) + m2 * widen(p2[c])
                    half_done[row, column, c] = (
                        upper + m3 * widen(p3[c]) + m4 * widen(p4[c]) + m5 * widen(p5[c])
                    )
        for row in range(outputs):
            line = half_done[row]
            for column in range(outputs):
                place = target_tiles[tile, row, column]
                if place == OUTSIDE:
                    continue
                m0, m1, m2, m3, m4, m5 = matrix[column]
                for c in range(channels):
                    left = shift[c] + m0 * line[0, c] + m1 * line[1, c] + m2 * line[2, c]
                    value = left + m3 * line[3, c] + m4 * line[4, c] + m5 * line[5, c]
                    target[place, c] = narrow(floor if value < floor else value, target.dtype)
