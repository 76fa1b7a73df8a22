"""Fold batch norm into the weights and cast them once, for a model that predicts."""

from typing import Any

import torch
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from torch import nn

from giou_rcnn.speed.constants import declare_constant
from giou_rcnn.speed.layer import scaled
from giou_rcnn.speed.modules.convolutions import is_stock_conv, scale_and_shift
from giou_rcnn.speed.patching import is_known_code
from giou_rcnn.speed.temporary import Attributes, TemporaryAttributes


def folded_weights(model: nn.Module, dtype: torch.dtype) -> TemporaryAttributes:
    """For a model whose weights stay as they are, while it predicts under autocast to `dtype`."""
    if not is_known_code(model):
        return {}
    large = set(_large_layers(model))
    folded: dict[nn.Module, Attributes] = {}
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            folded[layer] = _folded(layer, dtype) if layer in large else {"weight": layer.weight.detach()}
            declare_constant(folded[layer]["weight"])
    return folded


def fold_for_good(model: nn.Module, dtype: torch.dtype) -> None:
    """Let `folded_weights` replace the model's own. It can then neither train nor load a checkpoint."""
    model.requires_grad_(False)
    for layer, attributes in folded_weights(model, dtype).items():
        for name, value in attributes.items():
            setattr(layer, name, None if value is None else nn.Parameter(value, requires_grad=False))
        declare_constant(layer.get_parameter("weight"))


def _large_layers(model: nn.Module) -> list[Any]:
    """The stock layers that hold most weights. Those that predict, and may do so in fp32, are left out."""
    modules: list[Any] = list(model.modules())
    convs = [m for m in modules if is_stock_conv(m) and (m.norm is not None or m.kernel_size != (1, 1))]
    return convs + [fc for head in modules if isinstance(head, FastRCNNConvFCHead) for fc in head.fcs]


@torch.no_grad()
def _folded(layer: Any, dtype: torch.dtype) -> Attributes:
    if type(getattr(layer, "norm", None)) not in (FrozenBatchNorm2d, nn.BatchNorm2d):
        return {"weight": layer.weight.detach().to(dtype)}
    scale, shift = scale_and_shift(layer.norm, layer.bias)
    return {"weight": scaled(layer.weight, scale).to(dtype), "bias": shift, "norm": None}
