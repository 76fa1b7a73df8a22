"""Stand-ins for a layer's weights, made once, where the layer would fold and cast them on every call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from torch import Tensor, nn

from giou_rcnn.speed.convolutions import is_stock_conv, scale_and_shift
from giou_rcnn.speed.elementwise import scaled_as

Attributes = dict[str, Any]
StandIns = Mapping[nn.Module, Attributes]


def large_layers(model: nn.Module) -> list[Any]:
    """The stock layers that hold most weights. Those that predict, and may do so in fp32, are left out."""
    modules: list[Any] = list(model.modules())
    convs = [m for m in modules if is_stock_conv(m) and (m.norm is not None or m.kernel_size != (1, 1))]
    return convs + [fc for head in modules if isinstance(head, FastRCNNConvFCHead) for fc in head.fcs]


@torch.no_grad()
def stand_in(layer: Any, dtype: torch.dtype, *, fold: bool) -> tuple[Attributes, Tensor | None]:
    """The layer's weight in `dtype`, with its batch norm folded in if asked, and that norm's scale."""
    if not fold:
        return {"weight": layer.weight.detach().to(dtype)}, None
    scale, shift = scale_and_shift(layer.norm, layer.bias)
    return {"weight": scaled_as(layer.weight, scale, dtype), "bias": shift, "norm": None}, scale


def merged(*groups: StandIns) -> StandIns:
    """Where two name the same attribute of a layer, the later one wins."""
    result: dict[nn.Module, Attributes] = {}
    for group in groups:
        for layer, attributes in group.items():
            result.setdefault(layer, {}).update(attributes)
    return result


@contextmanager
def standing_in(stand_ins: StandIns) -> Iterator[None]:
    # A layer finds an instance attribute before its parameter, but `state_dict` does not.
    for layer, attributes in stand_ins.items():
        vars(layer).update(attributes)
    try:
        yield
    finally:
        for layer, attributes in stand_ins.items():
            for name in attributes:
                del vars(layer)[name]
