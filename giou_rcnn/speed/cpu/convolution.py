"""A CPU convolution that takes the fastest kernel for each of its three products.

The choice depends on shapes and the CPU's features, never on timing, so that a run repeats bit for bit.
"""

import itertools

import torch
from torch import Tensor
from torch.nn import functional as F

from giou_rcnn.speed.cpu import winograd
from giou_rcnn.speed.cpu.elementwise import finish, scaled_as
from giou_rcnn.speed.cpu.products import can_pack, mkl_is_slow, onednn_convolution, packed_product, product
from giou_rcnn.speed.layer import Device, Gradients, Layer, convolve, scaled
from giou_rcnn.speed.pixels import as_maps, as_rows

FEWEST_SPARSE_PIXELS = 8192


class _Direct:
    """oneDNN's convolution, except for the weight gradients that a matrix product gives faster."""

    def __init__(self, x: Tensor, weight: Tensor, scale: Tensor | None, layer: Layer) -> None:
        self.x, self.weight, self.scale, self.layer = x, weight, scale, layer

    def _folded(self) -> Tensor:
        return scaled(self.weight, self.scale)

    def forward(self, shift: Tensor | None, residual: Tensor | None) -> Tensor:
        (stride, padding, relu), x = self.layer, self.x
        if x.dtype == torch.float64 or not torch.backends.mkldnn.is_available():
            return finish(F.conv2d(x, self.weight, None, stride, padding), self.scale, shift, residual, relu)
        shift = None if shift is None else shift.to(x.dtype)
        # The variant that also adds the residual spends more on a needless copy than it saves.
        activation = "relu" if relu and residual is None else "none"
        y = onednn_convolution(x, self._folded(), shift, padding, stride, activation=activation)
        return y if residual is None else finish(y, None, None, residual, relu)

    def gradients(self, grad: Tensor, needs_x: bool, needs_weight: bool) -> Gradients:
        by_product = grad.dtype != torch.bfloat16 and not mkl_is_slow(grad)
        grad_x, grad_weight = self.layer.gradients(
            grad, self.x, self._folded(), needs_x, needs_weight and not by_product
        )
        if needs_weight and by_product:
            grad_weight = self._weight_gradient(as_rows(grad))
        return grad_x, None if grad_weight is None else scaled(grad_weight, self.scale)

    def _weight_gradient(self, grad_rows: Tensor) -> Tensor:
        return as_maps(product(grad_rows.T, self._window_rows()), self.weight.shape)

    def _output_shape(self) -> tuple[int, ...]:
        sides = zip(
            self.x.shape[2:], self.weight.shape[2:], self.layer.stride, self.layer.padding, strict=True
        )
        height, width = (
            (side + 2 * padding - kernel) // stride + 1 for side, kernel, stride, padding in sides
        )
        return self.x.shape[0], self.weight.shape[0], height, width

    def _is_pointwise(self) -> bool:
        return self.weight.shape[2:] == self.layer.stride == (1, 1) and self.layer.padding == (0, 0)

    def _padded_x(self) -> Tensor:
        rows, columns = self.layer.padding
        return F.pad(self.x, (columns, columns, rows, rows)) if rows or columns else self.x

    def _windows(self, padded: Tensor) -> Tensor:
        """A view, (N, H, W, kernel height, kernel width, C), of what each output pixel reads."""
        (height, width), (down, across) = self.weight.shape[2:], self.layer.stride
        return padded.unfold(2, height, down).unfold(3, width, across).movedim(1, 5)

    def _window_rows(self) -> Tensor:
        if self._is_pointwise():
            return as_rows(self.x)
        return self._windows(self._padded_x()).flatten(3).flatten(0, 2)


class _MatrixProducts(_Direct):
    """Neither scales nor reorders the weights, which suits a map that is smaller than they are."""

    def _matrix(self) -> Tensor:
        return self.weight.movedim(1, 3).flatten(1)

    def forward(self, shift: Tensor | None, residual: Tensor | None) -> Tensor:
        y = as_maps(product(self._window_rows(), self._matrix().T), self._output_shape())
        return finish(y, self.scale, shift, residual, self.layer.relu)

    def gradients(self, grad: Tensor, needs_x: bool, needs_weight: bool) -> Gradients:
        rows = as_rows(grad) if self.scale is None else as_rows(grad) * self.scale
        grad_x = self._add_windows(product(rows, self._matrix())) if needs_x else None
        return grad_x, self._weight_gradient(rows) if needs_weight else None

    def _add_windows(self, values: Tensor) -> Tensor:
        if self._is_pointwise():
            return as_maps(values, self.x.shape)
        (top, left), (images, channels, height, width) = self.layer.padding, self.x.shape
        total = values.new_zeros(images, height + 2 * top, width + 2 * left, channels).permute(0, 3, 1, 2)
        windows = self._windows(total)
        for row, column in itertools.product(*map(range, self.weight.shape[2:])):
            windows[..., row, column, :].add_(values.view_as(windows)[..., row, column, :])
        return total[:, :, top : top + height, left : left + width]


class _Packed(_MatrixProducts):
    """For a constant weight."""

    def forward(self, shift: Tensor | None, residual: Tensor | None) -> Tensor:
        relu = self.layer.relu
        rows = packed_product(self._window_rows(), self.weight, shift, relu and residual is None)
        y = as_maps(rows, self._output_shape())
        return y if residual is None else finish(y, None, None, residual, relu)


class _Winograd(_Direct):
    def forward(self, shift: Tensor | None, residual: Tensor | None) -> Tensor:
        y = winograd.convolve(self.x, self._folded(), shift, self.layer.relu and residual is None)
        return y if residual is None else finish(y, None, None, residual, self.layer.relu)

    def gradients(self, grad: Tensor, needs_x: bool, needs_weight: bool) -> Gradients:
        # A large map without a ReLU is typically an FPN output, with gradient only under RoIs and anchors.
        maybe_sparse = not self.layer.relu and self.x[0, 0].numel() >= FEWEST_SPARSE_PIXELS
        grad_x, grad_weight = winograd.gradients(grad, self.x, self._folded(), maybe_sparse)
        return grad_x, scaled(grad_weight, self.scale)


def _kernels_for(x: Tensor, weight: Tensor, scale: Tensor | None, layer: Layer) -> _Direct:
    (images, _, height, width), (outputs, _, *window), kind = x.shape, weight.shape, _Direct
    pixels = images * (height // layer.stride[0]) * (width // layer.stride[1])
    if window == [3, 3] and layer.stride == layer.padding == (1, 1) and winograd.pays(x, weight):
        kind = _Winograd
    elif scale is None and can_pack(weight, x) and (window == [1, 1] or pixels <= 2 * outputs):
        kind = _Packed
    elif pixels <= outputs:
        kind = _MatrixProducts
    elif x.dtype == torch.bfloat16 and window == [1, 1]:
        # oneDNN's weight gradient is slower, and with a stride and few channels it overruns its buffer.
        kind = _MatrixProducts
    return kind(x, weight, scale, layer)


CPU = Device(_kernels_for, lambda weight, scale, dtype, _: scaled_as(weight, scale, dtype))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if can_pack(weight, x) and not x.requires_grad:
        return packed_product(x, weight, bias, relu=False)
    if not mkl_is_slow(x):
        return F.linear(x, weight, bias)
    maps = as_maps(x.contiguous(), (1, x.shape[1], len(x), 1))
    return as_rows(convolve(maps, weight[:, :, None, None], None, bias, None, Layer(), CPU))
