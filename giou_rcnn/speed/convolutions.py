"""Channels-last convolutions that absorb their frozen batch norm, residual and ReLU."""

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling.backbone.resnet import BottleneckBlock
from torch import Tensor, nn
from torch.nn import functional as F

from giou_rcnn.speed.cpu_convolution import CpuConvolution, scaled, suits_cpu_kernels
from giou_rcnn.speed.patching import behaves_as, override


def rewrite(module: Conv2d | BottleneckBlock) -> None:
    if _is_stock_conv(module):
        override(module, "forward", _conv_forward)
    elif behaves_as(module, BottleneckBlock, "forward") and all(
        _is_stock_conv(conv) and conv.activation is None for conv in module.children()
    ):
        override(module, "forward", _bottleneck_forward)


def _is_stock_conv(module: nn.Module) -> bool:
    return behaves_as(module, Conv2d, "forward")


def _conv_forward(self: Conv2d, x: Tensor) -> Tensor:
    if x.numel() == 0:
        return Conv2d.forward(self, x)
    relu = type(self.activation) is nn.ReLU
    x = _convolve(self, x, relu=relu)
    return x if relu or self.activation is None else self.activation(x)


def _bottleneck_forward(self: BottleneckBlock, x: Tensor) -> Tensor:
    if x.numel() == 0:
        return BottleneckBlock.forward(self, x)
    narrow = _convolve(self.conv2, _convolve(self.conv1, x, relu=True), relu=True)
    shortcut = x if self.shortcut is None else _convolve(self.shortcut, x, relu=False)
    return _convolve(self.conv3, narrow, relu=True, residual=shortcut)


def _convolve(conv: Conv2d, x: Tensor, relu: bool, residual: Tensor | None = None) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    weight, scale, shift, norm = conv.weight, None, conv.bias, conv.norm
    if type(norm) is FrozenBatchNorm2d:
        # Folded on every call. Baked into the parameter, the scale would change its learning rate and
        # weight decay; cached, it would be stale once a checkpoint loads.
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = norm.bias + scale * (-norm.running_mean if shift is None else shift - norm.running_mean)
        norm = None
    if norm is None and suits_cpu_kernels(conv, x):
        return CpuConvolution.apply(x, weight, scale, shift, residual, conv.stride, conv.padding, relu)

    x = F.conv2d(x, scaled(weight, scale), shift, conv.stride, conv.padding, conv.dilation, conv.groups)
    if norm is not None:
        x = norm(x)
    if residual is not None:
        x += residual
    return x.relu_() if relu else x
