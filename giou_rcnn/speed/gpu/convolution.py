"""A convolution with its norm's scale and shift, its residual and its ReLU, in few launches on a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from giou_rcnn.speed.layer import Layer


def _scaled_like(like: Tensor, weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """In one launch, and in the memory layout of `like`."""
    result = torch.empty_like(like, dtype=dtype)
    return result.copy_(weight) if scale is None else torch.mul(weight, scale.view(-1, 1, 1, 1), out=result)


class GpuConvolution(torch.autograd.Function):
    """relu(conv(x, weight) * scale + shift + residual), in the type of `x`. `scale` is a constant."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scale: Tensor | None,
        shift: Tensor | None,
        residual: Tensor | None,
        layer: Layer,
    ) -> Tensor:
        ctx.layer, ctx.stored_as = layer, weight.dtype
        if scale is not None or weight.dtype != x.dtype:
            weight = _scaled_like(weight, weight, scale, x.dtype)
        shift = None if shift is None else shift.to(x.dtype)
        geometry = layer.stride, layer.padding, (1, 1), 1
        if layer.relu and FUSES and x.dtype in (torch.float16, torch.bfloat16):
            if residual is None:
                y = torch.cudnn_convolution_relu(x, weight, shift, *geometry)
            else:
                y = torch.cudnn_convolution_add_relu(x, weight, residual, 1, shift, *geometry)
        else:
            y = F.conv2d(x, weight, shift, *geometry)
            y = y if residual is None else y.add_(residual)
            y = y.relu_() if layer.relu else y
        ctx.save_for_backward(x, weight, scale, y if layer.relu else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale, y = ctx.saved_tensors
        needs_x, needs_weight, _, needs_shift, needs_residual = ctx.needs_input_grad[:5]
        if y is not None:
            grad = torch.ops.aten.threshold_backward(grad, y, 0)
        geometry = ctx.layer.stride, ctx.layer.padding, (1, 1), False, (0, 0), 1
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
            grad, x, weight, None, *geometry, (needs_x, needs_weight, False)
        )
        if needs_weight:
            grad_weight = _scaled_like(weight, grad_weight, scale, ctx.stored_as)
        grad_shift = grad.sum((0, 2, 3), dtype=ctx.stored_as) if needs_shift else None
        return grad_x, grad_weight, None, grad_shift, grad if needs_residual else None, None


FUSES = __import__("os").environ.get("FUSES", "1") == "1"
