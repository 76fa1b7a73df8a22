"""A feature pyramid whose top-down path stays in the type of its maps. Autocast would make it fp32."""

import torch
from detectron2.modeling import FPN
from torch import Tensor
from torch.nn import functional as F

from giou_rcnn.speed.patching import behaves_as, override
from giou_rcnn.speed.precision import autocast
from giou_rcnn.speed.sections import run_section


def rewrite(module: FPN) -> None:
    if behaves_as(module, FPN, "forward"):
        override(module, "forward", _forward)


def _forward(self: FPN, images: Tensor) -> dict[str, Tensor]:
    return run_section(_pyramid, self, images)


def _pyramid(fpn: FPN, images: Tensor) -> dict[str, Tensor]:
    stages, coarser = fpn.bottom_up(images), None
    levels: list[Tensor] = []
    for name, lateral, output in zip(fpn.in_features[::-1], fpn.lateral_convs, fpn.output_convs, strict=True):
        merged = lateral(stages[name])
        if coarser is not None:
            with autocast(merged.device, torch.float32):
                merged = merged + F.interpolate(coarser, scale_factor=2.0, mode="nearest")
            if fpn._fuse_type == "avg":
                merged = merged / 2
        levels.insert(0, output(merged))
        coarser = merged
    if fpn.top_block is not None:
        sources = dict(zip(fpn._out_features, levels, strict=False)) | stages
        levels += fpn.top_block(sources[fpn.top_block.in_feature])
    return dict(zip(fpn._out_features, levels, strict=True))
