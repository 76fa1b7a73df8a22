"""CPU matrix products. torch gives fp32 ones to MKL, which on AMD with AVX-512 has half oneDNN's pace."""

import functools

import torch
from torch import Tensor

from giou_rcnn.speed.constants import in_form, is_constant

WIDE_VECTORS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Weights that are packed for this many rows serve any other number well.
TYPICAL_ROWS = 512


def mkl_is_slow(operand: Tensor) -> bool:
    return WIDE_VECTORS and operand.dtype == torch.float32


def product(left: Tensor, right: Tensor) -> Tensor:
    """(M, K) @ (K, N), without gradient."""
    if not mkl_is_slow(left):
        return left @ right
    # With other strides, oneDNN falls back on a reference loop.
    columns = right.T if right.T.is_contiguous() else right.contiguous().T
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), columns, None, "none", [], "")


def can_pack(weight: Tensor, x: Tensor) -> bool:
    return WIDE_VECTORS and x.dtype == weight.dtype != torch.float64 and is_constant(weight)


def packed_product(rows: Tensor, weight: Tensor, shift: Tensor | None, relu: bool) -> Tensor:
    """A linear layer, or a convolution on the rows of its windows, without gradient.

    oneDNN reorders plain weights on every call, which for few rows takes as long as the product.
    """
    packed, activation = in_form(weight, "matrix", lambda: _packed(weight)), "relu" if relu else "none"
    return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), packed, shift, activation, [], "")


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.movedim(1, -1).flatten(1), TYPICAL_ROWS)


def onednn_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    padding: tuple[int, int] = (0, 0),
    stride: tuple[int, int] = (1, 1),
    groups: int = 1,
    activation: str = "none",
) -> Tensor:
    """Without gradient. On one thread, `conv2d` would give a 1 x 1 layer to MKL."""
    return torch.ops.mkldnn._convolution_pointwise(
        x, weight, bias, padding, stride, (1, 1), groups, activation, [], ""
    )


def new_groups(like: Tensor, groups: int, count: int) -> Tensor:
    """Empty (G, M, K) rows, with the width of `like`, laid out as `grouped_product` reads them."""
    if mkl_is_slow(like):
        return like.new_empty(count, groups, like.shape[1]).transpose(0, 1)
    return like.new_empty(groups, count, like.shape[1])


def grouped_product(rows: Tensor, weights: Tensor) -> Tensor:
    """(G, M, K) and (G, N, K) -> (G, M, N): each group of rows through its own linear layer.

    The weights may have been through `pack_groups`.
    """
    if not mkl_is_slow(rows):
        return rows @ weights.mT
    groups, count, _ = rows.shape
    pixels = rows.transpose(0, 1).view(1, count, 1, -1).permute(0, 3, 1, 2)
    maps = onednn_convolution(pixels, weights if weights.is_mkldnn else _as_filters(weights), groups=groups)
    return maps.permute(0, 2, 3, 1).reshape(count, groups, -1).transpose(0, 1)


def pack_groups(weights: Tensor, count: int) -> Tensor:
    """For weights that `grouped_product` will read many times, with `count` rows in each group."""
    if not mkl_is_slow(weights):
        return weights
    groups, _, width = weights.shape
    return torch.ops.mkldnn._reorder_convolution_weight(
        _as_filters(weights), (0, 0), (1, 1), (1, 1), groups, (1, groups * width, count, 1)
    )


@functools.lru_cache(4096)
def packed_layout(shape: tuple[int, ...], dtype: torch.dtype, count: int, threads: int) -> bytes:
    """Equal for the counts that can share packed weights. Other packing is 100 times slower than none."""
    packed = pack_groups(torch.empty(shape, dtype=dtype), count)
    return torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes() if packed.is_mkldnn else b""


def _as_filters(weights: Tensor) -> Tensor:
    return weights.flatten(0, 1)[:, :, None, None]
