"""YOLOv3's three branches, from the coarsest scale to the finest, in the order of Darknet's files."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from giou_rcnn.modeling.yolo.darknet import conv_unit

ANCHORS_PER_CELL = 3
# The columns of an anchor's row of outputs.
DELTAS, OBJECTNESS, CLASSES = slice(0, 4), 4, slice(5, None)

# Nearly every anchor is background. At even odds their loss would wreck the first steps.
_OBJECT_PRIOR = 0.01


class _Branch(nn.Module):
    def __init__(self, inputs: int, coarser: int, width: int, num_classes: int, norm: str) -> None:
        super().__init__()
        if coarser:
            self.reduce = conv_unit(coarser, width, 1, norm)
            inputs += width
        layers = [conv_unit(inputs, width, 1, norm)]
        for _ in range(2):
            layers += [conv_unit(width, 2 * width, 3, norm), conv_unit(2 * width, width, 1, norm)]
        self.trunk = nn.Sequential(*layers)
        self.expand = conv_unit(width, 2 * width, 3, norm)
        self.anchor_outputs = nn.Linear(2 * width, ANCHORS_PER_CELL * (CLASSES.start + num_classes))

        nn.init.normal_(self.anchor_outputs.weight, std=0.01)
        bias = self.anchor_outputs.bias.data.zero_().view(ANCHORS_PER_CELL, -1)
        bias[:, OBJECTNESS] = math.log(_OBJECT_PRIOR / (1 - _OBJECT_PRIOR))
        bias[:, CLASSES] = -math.log(num_classes)

    def forward(self, x: Tensor, coarser: Tensor | None) -> tuple[Tensor, Tensor]:
        if coarser is not None:
            x = torch.cat([F.interpolate(self.reduce(coarser), scale_factor=2.0), x], dim=1)
        trunk = self.trunk(x)
        pixels = self.expand(trunk).permute(0, 2, 3, 1).flatten(0, 2)
        with torch.autocast(x.device.type, enabled=False):  # in bf16, box deltas keep under three digits
            outputs = self.anchor_outputs(pixels.to(self.anchor_outputs.weight.dtype))
        return trunk, outputs.reshape(x.shape[0], -1, self.anchor_outputs.out_features // ANCHORS_PER_CELL)


class YOLOHead(nn.ModuleList):
    """Arguments list the scales from the finest, as Detectron2's do. Outputs do too."""

    def __init__(
        self, in_channels: Sequence[int], widths: Sequence[int], num_classes: int, norm: str = "BN"
    ) -> None:
        scales = zip(in_channels, [*widths[1:], 0], widths, strict=True)
        super().__init__(_Branch(*scale, num_classes, norm) for scale in reversed(list(scales)))

    def forward(self, features: list[Tensor]) -> Tensor:
        """(images, anchors, 5 + classes): anchors are ordered by scale, row, column and shape."""
        trunk, outputs = None, []
        for branch, x in zip(self, reversed(features), strict=True):
            trunk, own = branch(x, trunk)
            outputs.append(own)
        return torch.cat(outputs[::-1], dim=1)
