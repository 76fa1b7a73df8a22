"""Channels-last convolutions that absorb their frozen batch norm, residual and ReLU."""

from typing import Any

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling.backbone.resnet import BottleneckBlock
from torch import Tensor, nn
from torch.nn import functional as F

from giou_rcnn.speed.cpu import can_loop_over
from giou_rcnn.speed.gpu.convolution import GPU
from giou_rcnn.speed.layer import Layer, convolve, scaled
from giou_rcnn.speed.patching import behaves_as, override
from giou_rcnn.speed.precision import has_native_bf16

FOLDED_NORM = "folded_norm"


def rewrite(module: Conv2d | BottleneckBlock | nn.Linear) -> None:
    if is_stock_conv(module):
        module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        override(module, "forward", _conv_forward)
    elif behaves_as(module, BottleneckBlock, "forward") and all(
        is_stock_conv(conv) and conv.activation is None for conv in module.children()
    ):
        override(module, "forward", _bottleneck_forward)
    elif behaves_as(module, nn.Linear, "forward"):
        override(module, "forward", _linear_forward)


def is_stock_conv(module: nn.Module) -> bool:
    return behaves_as(module, Conv2d, "forward")


def scale_and_shift(norm: FrozenBatchNorm2d, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """norm(y + bias) is y * scale + shift."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias + scale * (-norm.running_mean if bias is None else bias - norm.running_mean)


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


def _linear_forward(self: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, by the CPU's fastest kernel."""
    if x.dim() != 2 or not len(x) or _cpu_kernels_type(x) != x.dtype:
        return F.linear(x, weight, bias)
    return _cpu().linear(x, weight, bias)


def _cpu() -> Any:
    from giou_rcnn.speed.cpu import convolution

    return convolution


def _computing_type(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def _gpu_kernels_type(x: Tensor) -> torch.dtype | None:
    # A compiler fuses the plain operators better itself.
    return _computing_type(x) if x.is_cuda and not torch.compiler.is_compiling() else None


def _cpu_kernels_type(x: Tensor) -> torch.dtype | None:
    """The type that a layer on `x` computes in, if our CPU kernels have it."""
    if not can_loop_over(x):
        return None
    dtype = _computing_type(x)
    native = dtype in (torch.float32, torch.float64) or (
        dtype == torch.bfloat16 and has_native_bf16(x.device)
    )
    return dtype if native else None


def _convolve(conv: Conv2d, x: Tensor, relu: bool, residual: Tensor | None = None) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    weight, scale, shift, norm = conv.weight, None, conv.bias, conv.norm
    if type(norm) is FrozenBatchNorm2d:
        # Folded on every call, unless a trainer vouches for the norm. Put into the parameter, the scale
        # would change its learning rate and weight decay; cached, it would be stale once a checkpoint loads.
        (scale, shift), norm = vars(conv).get(FOLDED_NORM) or scale_and_shift(norm, shift), None

    ordinary = conv.groups == 1 and conv.dilation == (1, 1) and not isinstance(conv.padding, str)
    if ordinary and (dtype := _cpu_kernels_type(x) or _gpu_kernels_type(x)):
        device, layer = (
            GPU if x.is_cuda else _cpu().CPU,
            Layer(conv.stride, conv.padding, relu and norm is None),
        )
        if norm is None:
            residual = None if residual is None else residual.to(dtype)
            return convolve(x.to(dtype), weight, scale, shift, residual, layer, device)
        # On a GPU, autocast would leave a group norm's output in fp32 for all that follows.
        x = norm(convolve(x.to(dtype), weight, scale, shift, None, layer, device)).to(dtype)
    else:
        x = F.conv2d(x, scaled(weight, scale), shift, conv.stride, conv.padding, conv.dilation, conv.groups)
        x = x if norm is None else norm(x)
    if residual is not None:
        x += residual
    return x.relu_() if relu else x
