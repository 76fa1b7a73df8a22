"""Rotated boxes as (N, 5) tensors, in operations that trace."""

import math

import torch
from torch import Tensor

RADIAN = 180 / math.pi  # in degrees


def upright_around(boxes: Tensor) -> Tensor:
    """As x1, y1, x2, y2."""
    angle = boxes[:, 4:] / RADIAN
    half = (boxes[:, 2:4] * angle.cos().abs() + boxes[:, [3, 2]] * angle.sin().abs()) / 2
    return torch.cat([boxes[:, :2] - half, boxes[:, :2] + half], dim=1)


def rescaled(boxes: Tensor, scale: Tensor) -> Tensor:
    """`scale` is for x and y, which differ only by the rounding of an image's size."""
    angle = boxes[:, 4:] / RADIAN
    along = torch.cat([angle.cos(), angle.sin()], dim=1).square()
    stretch = (along * scale.square()[:1] + along[:, [1, 0]] * scale.square()[1:]).sqrt()
    return torch.cat([boxes[:, :2] * scale, boxes[:, 2:4] * stretch, boxes[:, 4:]], dim=1)
