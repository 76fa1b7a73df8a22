"""Prepare the weights once, in place of on every call."""

from typing import Any

import torch
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from torch import nn

from giou_rcnn.speed.constants import declare_constant
from giou_rcnn.speed.convolutions import is_stock_conv, scale_and_shift
from giou_rcnn.speed.elementwise import scaled


def hidden_layers(model: nn.Module) -> list[Any]:
    """The stock layers that hold most weights. Those that predict, and may do so in fp32, are left out."""
    modules: list[Any] = list(model.modules())
    convs = [m for m in modules if is_stock_conv(m) and (m.norm is not None or m.kernel_size != (1, 1))]
    return convs + [fc for head in modules if isinstance(head, FastRCNNConvFCHead) for fc in head.fcs]


def bake(model: nn.Module, dtype: torch.dtype) -> None:
    """Fold batch norms into their convolutions, and cast the large weights to the type they compute in.

    Afterwards the model can neither train nor load a checkpoint, and needs autocast to `dtype`.
    """
    model.requires_grad_(False)
    for layer in hidden_layers(model):
        if type(getattr(layer, "norm", None)) in (FrozenBatchNorm2d, nn.BatchNorm2d):
            scale, shift = scale_and_shift(layer.norm, layer.bias)
            layer.weight.data = scaled(layer.weight, scale)
            layer.bias, layer.norm = nn.Parameter(shift, requires_grad=False), None
        layer.weight.data = layer.weight.to(dtype)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            declare_constant(layer.weight)
