"""A full-precision CPU convolution that takes the fastest kernel for each of its three products.

The choice depends on shapes alone, never on timing, so that a run can be repeated bit for bit.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from giou_rcnn.speed.pixels import as_rows

Pair = tuple[int, int]


def suits_cpu_kernels(conv: nn.Conv2d, x: Tensor) -> bool:
    return (
        x.device.type == "cpu"
        and x.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled("cpu")
        and conv.groups == 1
        and conv.dilation == (1, 1)
        and not isinstance(conv.padding, str)
    )


class CpuConvolution(torch.autograd.Function):
    """relu(conv(x, weight) * scale + shift + residual), on channels-last maps. `scale` is a constant."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scale: Tensor | None,
        shift: Tensor | None,
        residual: Tensor | None,
        stride: Pair,
        padding: Pair,
        relu: bool,
    ) -> Tensor:
        y = F.conv2d(x, _scaled(weight, scale), shift, stride, padding)
        if residual is not None:
            y += residual
        if relu:
            y.relu_()
        ctx.save_for_backward(x, weight, scale, y if relu else None)
        ctx.geometry = stride, padding
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale, y = ctx.saved_tensors
        needs_x, needs_weight, _, needs_shift, needs_residual = ctx.needs_input_grad[:5]
        grad = grad.contiguous(memory_format=torch.channels_last)
        if y is not None:
            grad = torch.ops.aten.threshold_backward(grad, y, 0)
        grad_x = _input_gradient(grad, x, _scaled(weight, scale), *ctx.geometry) if needs_x else None
        grad_weight = (
            _scaled(_weight_gradient(grad, x, weight, *ctx.geometry), scale) if needs_weight else None
        )
        grad_shift = as_rows(grad).sum(0) if needs_shift else None
        return grad_x, grad_weight, None, grad_shift, grad if needs_residual else None, None, None, None


def _scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    return weight if scale is None else weight * scale.view(-1, 1, 1, 1)


def _input_gradient(grad: Tensor, x: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
    return torch.ops.aten.convolution_backward(
        grad, x, weight, None, stride, padding, (1, 1), False, (0, 0), 1, (True, False, False)
    )[0]


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
    # oneDNN's channels-last kernel for this product runs at under half the speed of a matrix product.
    if any(padding):
        x = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    outputs, inputs, height, width = weight.shape
    windows = x.unfold(2, height, stride[0]).unfold(3, width, stride[1]).permute(0, 2, 3, 4, 5, 1)
    product = as_rows(grad).T @ windows.reshape(-1, height * width * inputs)
    return product.view(outputs, height, width, inputs).permute(0, 3, 1, 2)
