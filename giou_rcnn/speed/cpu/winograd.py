"""3 x 3 convolution by Winograd's method, with fewer multiplications than the direct form.

Each tile of the output comes from the window of the input around it. Windows and weights are transformed
into spectra, multiplied in one matrix product for each place in a window, and transformed back. A tile of
4 x 4 takes 36 multiplications in place of 144, and one of 2 x 2 takes 16 in place of 36.
"""

import functools
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from giou_rcnn.speed.constants import in_form, is_constant
from giou_rcnn.speed.cpu.products import grouped_product, mkl_is_slow, new_groups, pack_groups, packed_layout
from giou_rcnn.speed.cpu.tiles import OUTSIDE, Tiles, transform
from giou_rcnn.speed.pixels import as_maps, as_rows
from giou_rcnn.speed.precision import at_least_fp32

FEWEST_CHANNELS = 64  # and twice that in bf16, whose direct form is twice as fast
FEWEST_PIXELS = 256
# A large tile makes the weights four times as large, which only many pixels repay.
FEWEST_PIXELS_FOR_LARGE_TILES = 1024
# Tiles are worked in groups of at most this many, so that a group stays in the cache.
GROUP_SIZE = 640

Matrix = NDArray[np.float64]


class _Method:
    """The transforms that evaluate polynomials at `points` and at infinity."""

    def __init__(self, *points: float) -> None:
        def evaluation(terms: int) -> Matrix:
            return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

        self.tile_side = len(points) - 1
        self.window = np.linalg.inv(evaluation(self.tile_side + 2)).T
        self.weight, self.tile = evaluation(3), evaluation(self.tile_side)


_SMALL = _Method(0, 1, -1)
_LARGE = _Method(0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5))  # half the rounding error of the usual 1 and 2


def pays(x: Tensor, weight: Tensor) -> bool:
    """Narrow layers spend more on transforming the maps than they save, and small maps on the weights."""
    fewest_channels = FEWEST_CHANNELS * (2 if x.dtype == torch.bfloat16 else 1)
    if min(weight.shape[:2]) < fewest_channels or _count_pixels(x) < FEWEST_PIXELS:
        return False
    # Where MKL is slow, a small tile saves less than it costs to hand new weights to oneDNN.
    return _method_for(x) is _LARGE or not mkl_is_slow(x) or is_constant(weight)


def _count_pixels(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def _method_for(x: Tensor) -> _Method:
    return _LARGE if _count_pixels(x) >= FEWEST_PIXELS_FOR_LARGE_TILES else _SMALL


def convolve(x: Tensor, weight: Tensor, shift: Tensor | None, relu: bool) -> Tensor:
    """conv2d(x, weight, shift, padding=1), channels-last."""
    (images, _, height, width), pixels, method = x.shape, as_rows(x), _method_for(x)
    changing = None if is_constant(weight) else _weight_spectrum(method.weight, weight)
    y = x.new_empty(len(pixels), len(weight))
    for windows in _groups(_windows(images, height, width, method.tile_side)):
        kernel = _constant_spectrum(method, weight, len(windows)) if changing is None else changing
        products = grouped_product(_spectrum(method.window, pixels, windows), kernel)
        transform(method.tile.T, *_as_table(products), y, _tiles(windows), shift, relu)
    return as_maps(y, (images, len(weight), height, width))


def gradients(grad: Tensor, x: Tensor, weight: Tensor, maybe_sparse: bool) -> tuple[Tensor, Tensor]:
    """The gradients of `convolve` with respect to `x` and `weight`.

    The first is a convolution of `grad` with the flipped weights. The second is the derivative, by those
    weights, of that convolution's product with `x`. So both use the same transformed windows of `grad`.
    """
    grad_pixels, pixels, method = as_rows(grad), as_rows(x), _method_for(x)
    flipped = method.weight[:, ::-1]
    if mkl_is_slow(x):  # oneDNN's kernel would transpose the spectrum, which is larger
        kernel = _weight_spectrum(flipped, weight.transpose(0, 1))
    else:
        kernel = _weight_spectrum(flipped, weight).mT
    all_windows = _windows(len(x), *x.shape[2:], method.tile_side)
    if maybe_sparse:
        has_gradient = np.append((torch.linalg.vector_norm(grad_pixels, dim=1) != 0).numpy(), False)
        all_windows = all_windows[has_gradient[all_windows].any(axis=(1, 2))]
    grad_x = x.new_zeros(pixels.shape) if maybe_sparse else x.new_empty(pixels.shape)
    total = None
    for windows in _groups(all_windows):
        spectrum = _spectrum(method.window, grad_pixels, windows)
        transform(method.tile.T, *_as_table(grouped_product(spectrum, kernel)), grad_x, _tiles(windows))
        grad_kernel = spectrum.mT @ _spectrum(method.tile, pixels, _tiles(windows))
        part = x.new_empty(9 * len(weight), x.shape[1])
        transform(flipped.T, *_as_table(grad_kernel), part, _taps(weight))
        total = part if total is None else at_least_fp32(total).add_(part)  # in bf16, a long sum would drift
    grad_weight = torch.zeros_like(weight) if total is None else as_maps(total, weight.shape)
    return as_maps(grad_x, x.shape), grad_weight


def _spectrum(matrix: Matrix, pixels: Tensor, tiles: Tiles) -> Tensor:
    """(P, C) pixels and T tiles of them -> (places, T, C)."""
    spectrum = new_groups(pixels, len(matrix) ** 2, len(tiles))
    transform(matrix, pixels, tiles, *_as_table(spectrum))
    return spectrum


def _weight_spectrum(matrix: Matrix, weight: Tensor) -> Tensor:
    """(O, I, 3, 3) -> (places, O, I)."""
    spectrum = weight.new_empty(len(matrix) ** 2, *weight.shape[:2])
    transform(matrix, as_rows(weight), _taps(weight), *_as_table(spectrum))
    return spectrum


def _constant_spectrum(method: _Method, weight: Tensor, tiles: int) -> Tensor:
    shape = len(method.weight) ** 2, *weight.shape[:2]
    form = method, packed_layout(shape, weight.dtype, tiles, torch.get_num_threads())
    return in_form(weight, form, lambda: pack_groups(_weight_spectrum(method.weight, weight), tiles))


def _as_table(spectrum: Tensor) -> tuple[Tensor, Tiles]:
    """The memory of a spectrum, whichever of its first two axes is outermost, and its tiles there."""
    places, count, channels = spectrum.shape
    if spectrum.is_contiguous():
        return spectrum.view(-1, channels), _interleaved(count, math.isqrt(places))
    return spectrum.transpose(0, 1).view(-1, channels), _in_order(count, math.isqrt(places))


def _taps(weight: Tensor) -> Tiles:
    return _in_order(len(weight), 3)


def _in_order(count: int, side: int) -> Tiles:
    return np.arange(count * side * side, dtype=np.int32).reshape(count, side, side)


@functools.lru_cache(32)
def _interleaved(count: int, side: int) -> Tiles:
    return _in_order(count, side).reshape(side, side, count).transpose(2, 0, 1).copy()


@functools.lru_cache(16)
def _windows(images: int, height: int, width: int, tile: int) -> Tiles:
    rows = np.arange(images * height * width, dtype=np.int32).reshape(images, height, width)
    rows = np.pad(rows, ((0, 0), (1, 1 + -height % tile), (1, 1 + -width % tile)), constant_values=OUTSIDE)
    windows = np.lib.stride_tricks.sliding_window_view(rows, (tile + 2, tile + 2), axis=(1, 2))
    return windows[:, ::tile, ::tile].copy().reshape(-1, tile + 2, tile + 2)


def _tiles(windows: Tiles) -> Tiles:
    return windows[:, 1:-1, 1:-1]


def _groups(windows: Tiles) -> list[Tiles]:
    count = math.ceil(len(windows) / GROUP_SIZE)
    return np.array_split(windows, count) if count else []
