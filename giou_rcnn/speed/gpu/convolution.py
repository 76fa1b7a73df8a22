"""cuDNN's convolution, in few launches."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from giou_rcnn.speed.layer import Device, Gradients, Layer


def _scaled_as(weight: Tensor, scale: Tensor | None, dtype: torch.dtype, like: Tensor) -> Tensor:
    result = torch.empty_like(like, dtype=dtype)
    return result.copy_(weight) if scale is None else torch.mul(weight, scale.view(-1, 1, 1, 1), out=result)


class _Cudnn(NamedTuple):
    x: Tensor
    weight: Tensor
    scale: Tensor | None  # already folded into the weight
    layer: Layer

    def forward(self, shift: Tensor | None, residual: Tensor | None) -> Tensor:
        x, weight, _, layer = self
        shift = None if shift is None else shift.to(x.dtype)
        geometry = layer.stride, layer.padding, (1, 1), 1
        if layer.relu and x.dtype in (torch.float16, torch.bfloat16):
            if residual is None:
                return torch.cudnn_convolution_relu(x, weight, shift, *geometry)
            return torch.cudnn_convolution_add_relu(x, weight, residual, 1, shift, *geometry)
        y = F.conv2d(x, weight, shift, *geometry)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if layer.relu else y

    def gradients(self, grad: Tensor, needs_x: bool, needs_weight: bool) -> Gradients:
        return self.layer.gradients(grad, self.x, self.weight, needs_x, needs_weight)


GPU = Device(_Cudnn, _scaled_as)
