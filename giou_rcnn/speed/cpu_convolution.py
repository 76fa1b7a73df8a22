"""A full-precision CPU convolution that takes the fastest kernel for each of its three products.

The choice depends on shapes alone, never on timing, so that a run can be repeated bit for bit.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from giou_rcnn.speed import winograd
from giou_rcnn.speed.pixels import as_maps, as_rows

Pair = tuple[int, int]

FEWEST_SPARSE_PIXELS = 8192


def suits_cpu_kernels(conv: nn.Conv2d, x: Tensor) -> bool:
    return (
        x.device.type == "cpu"
        and x.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled("cpu")
        and conv.groups == 1
        and conv.dilation == (1, 1)
        and not isinstance(conv.padding, str)
    )


def scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    return weight if scale is None else weight * scale.view(-1, 1, 1, 1)


class _Direct:
    """oneDNN, but for the weight gradient, where its channels-last kernel is slower than a matrix product."""

    def __init__(self, x: Tensor, weight: Tensor, scale: Tensor | None, stride: Pair, padding: Pair) -> None:
        self.x, self.weight, self.scale, self.stride, self.padding = x, weight, scale, stride, padding

    def forward(self, shift: Tensor | None) -> Tensor:
        return F.conv2d(self.x, scaled(self.weight, self.scale), shift, self.stride, self.padding)

    def gradients(
        self, grad: Tensor, needs_x: bool, needs_weight: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        grad_x = grad_weight = None
        if needs_x:
            weight = scaled(self.weight, self.scale)
            grad_x = torch.ops.aten.convolution_backward(
                grad,
                self.x,
                weight,
                None,
                self.stride,
                self.padding,
                (1, 1),
                False,
                (0, 0),
                1,
                (True, False, False),
            )[0]
        if needs_weight:
            windows = self._windows(self._padded_x()).movedim(3, 5)
            product = as_rows(grad).T @ windows.flatten(3).flatten(0, 2)
            grad_weight = scaled(product.unflatten(1, windows.shape[3:]).movedim(3, 1), self.scale)
        return grad_x, grad_weight

    def _padded_x(self) -> Tensor:
        rows, columns = self.padding
        return F.pad(self.x, (columns, columns, rows, rows)) if rows or columns else self.x

    def _windows(self, padded: Tensor) -> Tensor:
        """A view, (N, H, W, C, kernel height, kernel width), of what each output pixel reads."""
        height, width = self.weight.shape[2:]
        return padded.unfold(2, height, self.stride[0]).unfold(3, width, self.stride[1]).movedim(1, 3)


class _MatrixProducts(_Direct):
    """For a map smaller than its weights, which are then neither scaled nor reordered."""

    def forward(self, shift: Tensor | None) -> Tensor:
        windows = self._windows(self._padded_x())
        rows = windows.flatten(3).flatten(0, 2) @ self.weight.flatten(1).T
        if self.scale is not None:
            rows *= self.scale
        if shift is not None:
            rows += shift
        images, height, width = windows.shape[:3]
        return as_maps(rows, (images, len(self.weight), height, width))

    def gradients(
        self, grad: Tensor, needs_x: bool, needs_weight: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        rows = as_rows(grad) if self.scale is None else as_rows(grad) * self.scale
        padded = self._padded_x()
        grad_x = self._add_windows(rows @ self.weight.flatten(1), padded) if needs_x else None
        if not needs_weight:
            return grad_x, None
        return grad_x, (rows.T @ self._windows(padded).flatten(3).flatten(0, 2)).view_as(self.weight)

    def _add_windows(self, values: Tensor, padded: Tensor) -> Tensor:
        if self.weight.shape[2:] == self.stride == (1, 1):
            total = as_maps(values, padded.shape)
        else:
            total = torch.zeros_like(padded)
            windows = self._windows(total)
            for row, column in itertools.product(*map(range, self.weight.shape[2:])):
                windows[..., row, column].add_(values.view_as(windows)[..., row, column])
        (top, left), (height, width) = self.padding, self.x.shape[2:]
        return total[:, :, top : top + height, left : left + width]


class _Winograd(_Direct):
    def forward(self, shift: Tensor | None) -> Tensor:
        return winograd.convolve(self.x, scaled(self.weight, self.scale), shift)

    def gradients(
        self, grad: Tensor, needs_x: bool, needs_weight: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        # A large map without a norm is typically an FPN output, with gradient only under RoIs and anchors.
        maybe_sparse = self.scale is None and self.x[0, 0].numel() >= FEWEST_SPARSE_PIXELS
        grad_x, grad_weight = winograd.gradients(grad, self.x, scaled(self.weight, self.scale), maybe_sparse)
        return grad_x, scaled(grad_weight, self.scale)


def _kernels(x: Tensor, weight: Tensor, scale: Tensor | None, stride: Pair, padding: Pair) -> _Direct:
    kind = _Direct
    if weight.shape[2:] == (3, 3) and stride == padding == (1, 1) and winograd.pays(x, weight):
        kind = _Winograd
    elif x[:, 0, :: stride[0], :: stride[1]].numel() <= len(weight):
        kind = _MatrixProducts
    return kind(x, weight, scale, stride, padding)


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
        # Detached, because autograd refuses a later in-place change to a view made here.
        y = _kernels(x, weight, scale, stride, padding).forward(shift).detach()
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
        grad_x, grad_weight = _kernels(x, weight, scale, *ctx.geometry).gradients(grad, needs_x, needs_weight)
        grad_shift = as_rows(grad).sum(0) if needs_shift else None
        return grad_x, grad_weight, None, grad_shift, grad if needs_residual else None, None, None, None
