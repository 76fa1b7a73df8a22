"""CPU matrix products. torch gives fp32 ones to MKL, which on AMD with AVX-512 has half oneDNN's pace."""

import torch
from torch import Tensor

WIDE_VECTORS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def mkl_is_slow(operand: Tensor) -> bool:
    return WIDE_VECTORS and operand.dtype == torch.float32


def product(left: Tensor, right: Tensor) -> Tensor:
    """(M, K) @ (K, N), without gradient."""
    if not mkl_is_slow(left):
        return left @ right
    # With other strides, oneDNN falls back on a reference loop.
    columns = right.T if right.T.is_contiguous() else right.contiguous().T
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), columns, None, "none", [], "")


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
    """(G, M, K) and (G, N, K) -> (G, M, N): each group of rows through its own linear layer."""
    if not mkl_is_slow(rows):
        return rows @ weights.mT
    groups, count, _ = rows.shape
    pixels = rows.transpose(0, 1).view(1, count, 1, -1).permute(0, 3, 1, 2)
    maps = onednn_convolution(pixels, weights.flatten(0, 1)[:, :, None, None], groups=groups)
    return maps.permute(0, 2, 3, 1).reshape(count, groups, -1).transpose(0, 1)
