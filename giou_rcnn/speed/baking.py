"""Prepare the weights once, for a model that predicts."""

import torch
from detectron2.layers import FrozenBatchNorm2d
from torch import nn

from giou_rcnn.speed.constants import declare_constant
from giou_rcnn.speed.patching import is_known_code
from giou_rcnn.speed.stand_ins import Attributes, StandIns, large_layers, stand_in


def baked_weights(model: nn.Module, dtype: torch.dtype) -> StandIns:
    """For a model whose weights stay as they are, while it predicts under autocast to `dtype`."""
    if not is_known_code(model):
        return {}
    large = set(large_layers(model))
    baked: dict[nn.Module, Attributes] = {}
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            fold = layer in large and type(getattr(layer, "norm", None)) in (
                FrozenBatchNorm2d,
                nn.BatchNorm2d,
            )
            baked[layer], _ = stand_in(layer, dtype if layer in large else layer.weight.dtype, fold=fold)
            declare_constant(baked[layer]["weight"])
    return baked


def bake(model: nn.Module, dtype: torch.dtype) -> None:
    """Let `baked_weights` replace the model's own, after which it can neither train nor load a checkpoint."""
    model.requires_grad_(False)
    for layer, attributes in baked_weights(model, dtype).items():
        for name, value in attributes.items():
            setattr(layer, name, None if value is None else nn.Parameter(value, requires_grad=False))
        declare_constant(layer.get_parameter("weight"))
