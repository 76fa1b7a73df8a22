"""Prepare the weights once, for a model that will only predict."""

from typing import Any

import torch
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from torch import nn

from giou_rcnn.speed.convolutions import is_stock_conv, scale_and_shift
from giou_rcnn.speed.elementwise import scaled


def bake(model: nn.Module, dtype: torch.dtype) -> None:
    """Fold batch norms into their convolutions, and cast the large weights to the type they compute in.

    Afterwards the model can neither train nor load a checkpoint, and needs autocast to `dtype`.
    """
    model.requires_grad_(False)
    modules: list[Any] = list(model.modules())
    for module in modules:
        large = module.fcs if isinstance(module, FastRCNNConvFCHead) else []
        if is_stock_conv(module) and type(module.norm) in (FrozenBatchNorm2d, nn.BatchNorm2d):
            scale, shift = scale_and_shift(module.norm, module.bias)
            module.weight.data = scaled(module.weight, scale)
            module.bias, module.norm = nn.Parameter(shift, requires_grad=False), None
            large = [module]
        for layer in large:
            layer.weight.data = layer.weight.to(dtype)
