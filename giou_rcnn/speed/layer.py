"""A convolution with its frozen norm, residual and ReLU as one operation, on any device's kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from giou_rcnn.speed.pixels import as_rows

Pair = tuple[int, int]
Gradients = tuple[Tensor | None, Tensor | None]


class Layer(NamedTuple):
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    relu: bool = False

    def gradients(self, grad: Tensor, x: Tensor, weight: Tensor, *wanted: bool) -> Gradients:
        """torch's own, for whichever of `x` and `weight` are wanted."""
        geometry = self.stride, self.padding, (1, 1), False, (0, 0), 1
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, (*wanted, False))[:2]


def scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    return weight if scale is None else weight * scale.view(-1, 1, 1, 1)


class Device(NamedTuple):
    # From (x, weight, scale, layer), an object with `forward(shift, residual)` and `gradients(grad, ...)`.
    kernels_for: Callable[[Tensor, Tensor, Tensor | None, Layer], Any]
    # `scaled(weight, scale).to(dtype)` in one pass, laid out as the last argument.
    scaled_as: Callable[[Tensor, Tensor | None, torch.dtype, Tensor], Tensor]


def convolve(x: Tensor, weight: Tensor, scale: Tensor | None, *rest: Any) -> Tensor:
    """relu(conv(x, weight) * scale + shift + residual), on channels-last maps, in the type of `x`.

    `scale` is a constant. The rest are the shift, the residual, the `Layer` and the `Device`.
    """
    if torch.is_grad_enabled() or _folds_first(x, weight, scale):
        return FusedConvolution.apply(x, weight, scale, *rest)
    shift, residual, layer, device = rest
    return device.kernels_for(x, weight, scale, layer).forward(shift, residual)  # nothing to cast or to save


def _folds_first(x: Tensor, weight: Tensor, scale: Tensor | None) -> bool:
    """A cast reads the weights anyway, so it takes the scale with it. cuDNN cannot apply one at all."""
    return weight.dtype != x.dtype or (x.is_cuda and scale is not None)


class FusedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor | None, *rest: Any) -> Tensor:
        shift, residual, ctx.layer, ctx.device = rest
        ctx.stored_as, ctx.scale, ctx.folded = weight.dtype, scale, _folds_first(x, weight, scale)
        if ctx.folded:
            weight, scale = ctx.device.scaled_as(weight, scale, x.dtype, weight), None
        # Detached, because autograd refuses a later in-place change to a view made here.
        y = ctx.device.kernels_for(x, weight, scale, ctx.layer).forward(shift, residual).detach()
        ctx.save_for_backward(x, weight, scale, y if ctx.layer.relu else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale, y = ctx.saved_tensors
        needs_x, needs_weight, _, needs_shift, needs_residual = ctx.needs_input_grad[:5]
        grad = grad.contiguous(memory_format=torch.channels_last)
        if y is not None:
            grad = torch.ops.aten.threshold_backward(grad, y, 0)
        kernels = ctx.device.kernels_for(x, weight, scale, ctx.layer)
        grad_x, grad_weight = kernels.gradients(grad, needs_x, needs_weight)
        if grad_weight is not None and ctx.folded:
            grad_weight = ctx.device.scaled_as(grad_weight, ctx.scale, ctx.stored_as, weight)
        sum_type = ctx.stored_as if x.is_cuda else None  # a CPU would first copy all of it to that type
        grad_shift = as_rows(grad).sum(0, dtype=sum_type) if needs_shift else None
        return grad_x, grad_weight, None, grad_shift, grad if needs_residual else None, None, None
