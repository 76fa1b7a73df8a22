"""Multiply small square tiles of pixels by a matrix on both sides, as each of Winograd's transforms does."""

from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray
from torch import Tensor

from giou_rcnn.speed.cpu.lanes import LANES, at_least, load, store
from giou_rcnn.speed.cpu.loops import in_parallel, per_channel, precise_type, tensor_loop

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
    matrix = np.ascontiguousarray(matrix, precise_type(source))
    shifts = per_channel(shift, source, 0, source.shape[1])
    tiles = np.ascontiguousarray(source_tiles), np.ascontiguousarray(target_tiles)
    in_parallel(_transform, len(source_tiles), matrix, source.contiguous(), target, *tiles, shifts, relu)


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
    # A row for each chunk of channels and each pixel, from a cache line's start.
    spare = np.zeros(SIDE * SIDE * (channels + LANES) + LANES, matrix.dtype)
    first = -spare.ctypes.data % 64 // spare.itemsize
    half_done = spare[first : first + (len(spare) - first) // LANES * LANES].reshape(-1, LANES)
    floor = 0 if relu else -np.inf
    for tile in range(start, stop):
        for column in range(inputs):
            rows = _rows(source_tiles, tile, column)
            for c in range(0, channels, LANES):
                pixels = _load_line(source, rows, inputs, c)
                for row in range(outputs):
                    place = (c // LANES * SIDE + row) * SIDE + column
                    store(half_done, place, 0, _dot(matrix, row, pixels))
        for row in range(outputs):
            for c in range(0, channels, LANES):
                k, added = (c // LANES * SIDE + row) * SIDE, load(shift, 0, c)
                pixels = _load_line(half_done, (k, k + 1, k + 2, k + 3, k + 4, k + 5), inputs, 0)
                for column in range(outputs):
                    value = _dot(matrix, column, pixels) + added
                    store(target, target_tiles[tile, row, column], c, at_least(value, floor))


# A line always has six values, so that it stays in registers. A side of 2, 3 or 4 leaves the last unused.
# Counting references to arrays (_nrt) would take several times as long as the arithmetic.
_inlined = register_jitable(forceinline=True, _nrt=False)


@_inlined
def _rows(tiles: Tiles, tile: int, column: int) -> tuple[int, ...]:
    rows, last = tiles[tile, :, column], tiles.shape[1] - 1
    return rows[0], rows[1], rows[min(2, last)], rows[min(3, last)], rows[last - 1], rows[last]


@_inlined
def _load_line(table: Any, rows: tuple[int, ...], side: int, c: int) -> tuple[Any, ...]:
    p0, p1 = load(table, rows[0], c), load(table, rows[1], c)
    p2 = load(table, rows[2], c) if side > 2 else p0
    p3 = load(table, rows[3], c) if side > 3 else p0
    p4, p5 = (load(table, rows[4], c), load(table, rows[5], c)) if side > 4 else (p0, p0)
    return p0, p1, p2, p3, p4, p5


@_inlined
def _dot(matrix: Any, row: int, pixels: tuple[Any, ...]) -> Any:
    total = matrix[row, 0] * pixels[0] + matrix[row, 1] * pixels[1]
    if matrix.shape[1] > 2:
        total = total + matrix[row, 2] * pixels[2]
    if matrix.shape[1] > 3:
        total = total + matrix[row, 3] * pixels[3]
    if matrix.shape[1] > 4:
        total = total + matrix[row, 4] * pixels[4] + matrix[row, 5] * pixels[5]
    return total
