"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3), with 36 multiplications where the direct form has 144.

Each 4 x 4 tile of the output comes from the 6 x 6 window of the input around it. Windows and weights are
transformed into spectra, multiplied in 36 matrix products, and transformed back.
"""

import functools
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from giou_rcnn.speed.pixels import as_maps, as_rows
from giou_rcnn.speed.precision import at_least_fp32
from giou_rcnn.speed.products import grouped_product, mkl_is_slow, new_groups
from giou_rcnn.speed.tiles import OUTSIDE, Tiles, transform

FEWEST_CHANNELS = 128
FEWEST_PIXELS = 1024
# Tiles are worked in groups of at most this many, so that a group stays in the cache.
GROUP_SIZE = 640

# With infinity, where the polynomials are evaluated. These halve the rounding error of the usual 1 and 2.
_POINTS = np.array([0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)])


def _evaluation(terms: int) -> NDArray[np.float64]:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


WINDOW, WEIGHT, TILE = np.linalg.inv(_evaluation(6)).T, _evaluation(3), _evaluation(4)


def pays(x: Tensor, weight: Tensor) -> bool:
    """Narrow layers spend more on transforming the maps than they save, and small maps on the weights."""
    images, _, height, width = x.shape
    return min(weight.shape[:2]) >= FEWEST_CHANNELS and images * height * width >= FEWEST_PIXELS


def convolve(x: Tensor, weight: Tensor, shift: Tensor | None, relu: bool) -> Tensor:
    """conv2d(x, weight, shift, padding=1), channels-last."""
    (images, _, height, width), pixels = x.shape, as_rows(x)
    kernel, y = _weight_spectrum(WEIGHT, weight), x.new_empty(len(pixels), len(weight))
    for windows in _groups(_windows(images, height, width)):
        products = grouped_product(_spectrum(WINDOW, pixels, windows), kernel)
        transform(TILE.T, *_as_table(products), y, _tiles(windows), shift, relu)
    return as_maps(y, (images, len(weight), height, width))


def gradients(grad: Tensor, x: Tensor, weight: Tensor, maybe_sparse: bool) -> tuple[Tensor, Tensor]:
    """The gradients of `convolve` with respect to `x` and `weight`.

    The first is a convolution of `grad` with the flipped weights. The second is the derivative, by those
    weights, of that convolution's product with `x`. So both use the same transformed windows of `grad`.
    """
    grad_pixels, pixels, flipped = as_rows(grad), as_rows(x), WEIGHT[:, ::-1]
    if mkl_is_slow(x):  # oneDNN's kernel would transpose the spectrum, which is four times as large
        kernel = _weight_spectrum(flipped, weight.transpose(0, 1))
    else:
        kernel = _weight_spectrum(flipped, weight).mT
    all_windows = _windows(len(x), *x.shape[2:])
    if maybe_sparse:
        has_gradient = np.append((torch.linalg.vector_norm(grad_pixels, dim=1) != 0).numpy(), False)
        all_windows = all_windows[has_gradient[all_windows].any(axis=(1, 2))]
    grad_x = x.new_zeros(pixels.shape) if maybe_sparse else x.new_empty(pixels.shape)
    grad_weight = at_least_fp32(x.new_zeros(9 * len(weight), x.shape[1]))  # in bf16, a long sum would drift
    part = x.new_empty(grad_weight.shape)
    for windows in _groups(all_windows):
        spectrum = _spectrum(WINDOW, grad_pixels, windows)
        transform(TILE.T, *_as_table(grouped_product(spectrum, kernel)), grad_x, _tiles(windows))
        grad_kernel = spectrum.mT @ _spectrum(TILE, pixels, _tiles(windows))
        transform(flipped.T, *_as_table(grad_kernel), part, _taps(weight))
        grad_weight += part
    return as_maps(grad_x, x.shape), as_maps(grad_weight, weight.shape)


def _spectrum(matrix: NDArray[np.float64], pixels: Tensor, tiles: Tiles) -> Tensor:
    """(P, C) pixels and T tiles of them -> (36, T, C)."""
    spectrum = new_groups(pixels, 36, len(tiles))
    transform(matrix, pixels, tiles, *_as_table(spectrum))
    return spectrum


def _weight_spectrum(matrix: NDArray[np.float64], weight: Tensor) -> Tensor:
    """(O, I, 3, 3) -> (36, O, I)."""
    spectrum = weight.new_empty(36, *weight.shape[:2])
    transform(matrix, as_rows(weight), _taps(weight), *_as_table(spectrum))
    return spectrum


def _as_table(spectrum: Tensor) -> tuple[Tensor, Tiles]:
    """The memory of a spectrum, whichever of its first two axes is outermost, and its tiles there."""
    _, count, channels = spectrum.shape
    if spectrum.is_contiguous():
        rows = np.arange(36 * count, dtype=np.int32).reshape(6, 6, count)
        return spectrum.view(-1, channels), rows.transpose(2, 0, 1)
    return spectrum.transpose(0, 1).view(-1, channels), _in_order(count, 6)


def _taps(weight: Tensor) -> Tiles:
    return _in_order(len(weight), 3)


def _in_order(count: int, side: int) -> Tiles:
    return np.arange(count * side * side, dtype=np.int32).reshape(count, side, side)


@functools.lru_cache(8)
def _windows(images: int, height: int, width: int) -> Tiles:
    rows = np.arange(images * height * width, dtype=np.int32).reshape(images, height, width)
    rows = np.pad(rows, ((0, 0), (1, 1 + -height % 4), (1, 1 + -width % 4)), constant_values=OUTSIDE)
    windows = np.lib.stride_tricks.sliding_window_view(rows, (6, 6), axis=(1, 2))
    return windows[:, ::4, ::4].copy().reshape(-1, 6, 6)


def _tiles(windows: Tiles) -> Tiles:
    return windows[:, 1:5, 1:5]


def _groups(windows: Tiles) -> list[Tiles]:
    count = math.ceil(len(windows) / GROUP_SIZE)
    return np.array_split(windows, count) if count else []
