"""The numbers that the box head regresses, from an upright proposal to a rotated box."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from giou_rcnn.modeling.rotated.boxes import RADIAN

_LARGEST_GROWTH = math.log(1000 / 16)  # as in stock


class RotatedCoding:
    """Seven deltas that are the same however a box is written, and that do not jump as it turns.

    Two shift the centre and one scales the area. Two give the elongation, as a vector at twice the angle,
    and two the direction of the sides, as a vector at four times the angle. Zeros give the proposal.
    """

    def __init__(self, upright_weights: Sequence[float]) -> None:
        x, y, width, height = upright_weights
        self.weights = (x, y, *[(width + height) / 2] * 3, 1.0, 1.0)

    def get_deltas(self, proposals: Tensor, boxes: Tensor) -> Tensor:
        centre, size = (proposals[:, :2] + proposals[:, 2:]) / 2, proposals[:, 2:] - proposals[:, :2]
        scale, elongation = _scale_and_elongation(boxes[:, 2:4])
        own_scale, own_elongation = _scale_and_elongation(size)
        angle = boxes[:, 4] / RADIAN
        columns = (
            *((boxes[:, :2] - centre) / size).unbind(1),
            scale - own_scale,
            elongation * (2 * angle).cos() - own_elongation,
            elongation * (2 * angle).sin(),
            (4 * angle).cos() - 1,
            (4 * angle).sin(),
        )
        return torch.stack([column * weight for column, weight in zip(columns, self.weights, strict=True)], 1)

    def apply_deltas(self, deltas: Tensor, proposals: Tensor) -> Tensor:
        """(N, 7) and (N, 4) to (N, 5), with angles within 45 degrees of upright."""
        centre, size = (proposals[:, :2] + proposals[:, 2:]) / 2, proposals[:, 2:] - proposals[:, :2]
        x, y, growth, along, across, cos, sin = (deltas[:, k] / each for k, each in enumerate(self.weights))
        angle = torch.atan2(sin, torch.where((cos == -1) & (sin == 0), 1, cos + 1)) / 4
        scale, elongation = _scale_and_elongation(size)
        scale = scale + growth.clamp(max=_LARGEST_GROWTH)
        elongation = (elongation + along) * (2 * angle).cos() + across * (2 * angle).sin()
        elongation = elongation.clamp(-_LARGEST_GROWTH, _LARGEST_GROWTH)
        shape = torch.stack([(scale + elongation).exp(), (scale - elongation).exp(), angle * RADIAN], 1)
        return torch.cat([centre + torch.stack([x, y], 1) * size, shape], dim=1)


def _scale_and_elongation(sizes: Tensor) -> tuple[Tensor, Tensor]:
    width, height = sizes[:, 0].log(), sizes[:, 1].log()
    return (width + height) / 2, (width - height) / 2
