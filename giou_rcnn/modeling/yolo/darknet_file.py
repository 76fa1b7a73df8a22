"""Darknet's weight files: a header, then every layer's numbers without names or shapes."""

import re
from pathlib import Path

import numpy as np
import torch
from detectron2.layers import Conv2d
from torch import Tensor, nn

from giou_rcnn.errors import UserError
from giou_rcnn.modeling.yolo.darknet import DarkNet53
from giou_rcnn.modeling.yolo.head import YOLOHead

_NORMED = ("norm.bias", "norm.weight", "norm.running_mean", "norm.running_var", "weight")
_PLAIN = ("bias", "weight")

Layout = dict[str, torch.Size]


def is_darknet_file(path: Path) -> bool:
    return re.search(r"\.(weights|backup|conv\.\d+)$", path.name) is not None


def _layout(num_classes: int) -> Layout:
    """What a file holds, in its order. With no classes, that is the backbone alone."""
    with torch.device("meta"):
        model = nn.ModuleDict({"backbone": DarkNet53()})
        if num_classes:
            model["head"] = YOLOHead((256, 512, 1024), (128, 256, 512), num_classes)
    state = model.state_dict()
    return {
        f"{layer}.{part}": state[f"{layer}.{part}"].shape
        for layer, module in model.named_modules()
        for part in {Conv2d: _NORMED, nn.Linear: _PLAIN}.get(type(module), ())
    }


def _count(layout: Layout) -> int:
    return sum(shape.numel() for shape in layout.values())


def read_darknet_file(path: Path) -> dict[str, Tensor]:
    """The weights of darknet53.conv.74, or of a whole YOLOv3, whose length tells its number of classes."""
    version = np.fromfile(path, "<i4", count=2).tolist()
    header = 16 if version in ([0, 0], [0, 1]) else 20  # its count of images seen grew to 64 bits in 0.2
    length = path.stat().st_size
    backbone, one_class, two_classes = (header + 4 * _count(_layout(classes)) for classes in range(3))
    per_class = two_classes - one_class
    if length != backbone and (length < one_class or (length - one_class) % per_class):
        raise UserError(
            f"{path} is cut short, or is of another network: it has {length:,} bytes. darknet53.conv.74 has "
            f"{backbone:,}, and YOLOv3 has {one_class - per_class:,} and {per_class:,} more for each class."
        )
    layout = _layout(0 if length == backbone else 1 + (length - one_class) // per_class)
    numbers = torch.from_numpy(np.fromfile(path, "<f4", offset=header))
    parts = numbers.split([shape.numel() for shape in layout.values()])
    weights = {name: part.view(shape) for (name, shape), part in zip(layout.items(), parts, strict=True)}
    if any((value < 0).any() for name, value in weights.items() if name.endswith("running_var")):
        raise UserError(f"{path} is cut short, or is of another network: it gives negative variances")
    return weights
