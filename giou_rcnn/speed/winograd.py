"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3), with 36 multiplications where the direct form has 144.

Each 4 x 4 tile of the output comes from the 6 x 6 window of the input around it. Windows and weights are
transformed, multiplied in 36 matrix products, and transformed back.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from giou_rcnn.speed.gather import starts_of, sum_rows
from giou_rcnn.speed.pixels import as_maps, as_rows
from giou_rcnn.speed.products import grouped_product

_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_WEIGHT = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # in 24ths
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]

FEWEST_CHANNELS = 128
FEWEST_PIXELS = 1024
# Tiles are worked in groups of at most this many, so that a group stays in the cache.
GROUP_SIZE = 512


def _on_both_axes(rows: list[list[int]]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64)
    return torch.kron(matrix, matrix)


class _GatheringTransform:
    """Reads groups of pixels and multiplies each by a matrix, as one weighted gather that skips its zeros."""

    def __init__(self, matrix: Tensor) -> None:
        nonzero = matrix != 0
        self._counts, self._columns = nonzero.sum(dim=1).int(), nonzero.nonzero()[:, 1]
        self._coefficients = F.one_hot(self._columns).T * matrix[nonzero]

    def __call__(self, pixels: Tensor, rows: Tensor) -> Tensor:
        """(P, C) pixels and (T, K) rows of them -> (T, 36, C). Row P reads as zeros."""
        last = len(pixels) - 1
        weights = (rows <= last).to(pixels.dtype) @ self._coefficients.to(pixels.dtype)
        entries = rows.clamp(max=last).gather(1, self._columns.expand(len(rows), -1))
        sums = sum_rows(
            pixels, entries.flatten(), weights.flatten(), starts_of(self._counts.repeat(len(rows)))
        )
        return sums.view(len(rows), 36, -1)


WEIGHT, OUTPUT = _on_both_axes(_WEIGHT) / 24**2, _on_both_axes(_OUTPUT)
_transform_windows, _transform_tiles = (
    _GatheringTransform(_on_both_axes(_INPUT)),
    _GatheringTransform(OUTPUT.T),
)


def pays(x: Tensor, weight: Tensor) -> bool:
    """Narrow layers spend more on transforming the maps than they save, and small maps on the weights."""
    images, _, height, width = x.shape
    precise = x.dtype != torch.bfloat16  # the transforms magnify rounding errors
    return precise and min(weight.shape[:2]) >= FEWEST_CHANNELS and images * height * width >= FEWEST_PIXELS


def convolve(x: Tensor, weight: Tensor, shift: Tensor | None) -> Tensor:
    """conv2d(x, weight, shift, padding=1), channels-last."""
    pixels, kernel = as_rows(x), _transform_weight(WEIGHT, weight)
    output = _Output(x, len(weight), x.new_empty)
    for windows in _groups(_windows(x)):
        tiles = _transform_back(grouped_product(_transform_windows(pixels, windows), kernel))
        if shift is not None:
            tiles += shift
        output.write(windows, tiles)
    return output.maps()


def gradients(grad: Tensor, x: Tensor, weight: Tensor, maybe_sparse: bool) -> tuple[Tensor, Tensor]:
    """The gradients of `convolve` with respect to `x` and `weight`.

    The first is a convolution of `grad` with the flipped weights. The second is the derivative, by those
    weights, of that convolution's product with `x`. So both use the same transformed windows of `grad`.
    """
    grad_pixels, pixels, all_windows = as_rows(grad), as_rows(x), _windows(x)
    flipped = WEIGHT.flip(1).to(x.dtype)
    kernel = _transform_weight(flipped, weight.transpose(0, 1))
    if maybe_sparse:
        has_gradient = F.pad(torch.linalg.vector_norm(grad_pixels, dim=1) != 0, (0, 1))
        all_windows = all_windows[has_gradient[all_windows].any(dim=1)]
    grad_x = _Output(x, x.shape[1], x.new_zeros if maybe_sparse else x.new_empty)
    grad_kernel = x.new_zeros(36, *weight.shape[:2])
    for windows in _groups(all_windows):
        transformed = _transform_windows(grad_pixels, windows)
        grad_x.write(windows, _transform_back(grouped_product(transformed, kernel)))
        grad_kernel.baddbmm_(
            transformed.permute(1, 2, 0), _transform_tiles(pixels, _tiles(windows)).transpose(0, 1)
        )
    return grad_x.maps(), (flipped.T @ grad_kernel.flatten(1)).view(3, 3, *weight.shape[:2]).permute(
        2, 3, 0, 1
    )


def _transform_weight(matrix: Tensor, weight: Tensor) -> Tensor:
    """(O, I, 3, 3) -> (36, O, I)."""
    return (matrix.to(weight.dtype) @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, *weight.shape[:2])


def _transform_back(products: Tensor) -> Tensor:
    """(T, 36, C) -> (T, 16, C)."""
    return torch.bmm(OUTPUT.to(products.dtype).expand(len(products), -1, -1), products)


def _windows(x: Tensor) -> Tensor:
    """(T, 36): the row in `as_rows(x)` of each pixel of each window. Padding has the row after the last."""
    images, _, height, width = x.shape
    count = images * height * width
    rows = torch.arange(count, dtype=torch.int32).view(images, height, width)
    rows = F.pad(rows, (1, 1 + -width % 4, 1, 1 + -height % 4), value=count)
    return rows.unfold(1, 6, 4).unfold(2, 6, 4).reshape(-1, 36)


def _tiles(windows: Tensor) -> Tensor:
    return windows.view(-1, 6, 6)[:, 1:5, 1:5].flatten(1)


def _groups(windows: Tensor) -> tuple[Tensor, ...]:
    count = math.ceil(len(windows) / GROUP_SIZE)
    return windows.tensor_split(count) if count else ()


class _Output:
    """Maps of the size of `x`, with a spare row for the parts of tiles that overhang the edge."""

    def __init__(self, x: Tensor, channels: int, allocate: Callable[..., Tensor]) -> None:
        images, _, height, width = x.shape
        self._shape = images, channels, height, width
        self._rows = allocate((images * height * width + 1, channels))

    def write(self, windows: Tensor, tiles: Tensor) -> None:
        self._rows[_tiles(windows).flatten().long()] = tiles.flatten(0, 1)

    def maps(self) -> Tensor:
        return as_maps(self._rows[:-1], self._shape)
