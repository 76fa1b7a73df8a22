"""The anchors of a square input: how their outputs become boxes, and which one each object is given to."""

import torch
from torch import Tensor

from giou_rcnn.modeling.yolo.head import ANCHORS_PER_CELL
from giou_rcnn.ops import pairwise_iou

STRIDES = (8, 16, 32)
_LARGEST_LOG_SCALE = 10  # far past any image, and short of an overflow in an area


class Anchors:
    """In the order of the head's outputs. `shapes` is (9, 2): widths and heights, three for each scale."""

    def __init__(self, shapes: Tensor, side: int) -> None:
        self.side, self._shapes = side, shapes
        levels = []
        for stride, own in zip(STRIDES, shapes.split(ANCHORS_PER_CELL), strict=True):
            edges = torch.arange(0, side, stride, dtype=shapes.dtype, device=shapes.device)
            y, x, _ = torch.meshgrid(edges, edges, own[:, 0], indexing="ij")
            columns = [x, y, own[:, 0].expand_as(x), own[:, 1].expand_as(x), torch.full_like(x, stride)]
            levels.append(torch.stack(columns, dim=-1).flatten(0, 2))
        # (anchors, 5): the cell's left and top, the anchor's width and height, and the cell's side.
        self.table = torch.cat(levels)

    def best_for(self, boxes: Tensor) -> Tensor:
        """For each box, the index of the anchor most like it in shape, in the cell that holds its centre."""
        centres, sizes = _centres_and_sizes(boxes)
        shape = pairwise_iou(_at_origin(sizes), _at_origin(self._shapes)).argmax(dim=1)
        strides = torch.tensor(STRIDES).to(boxes.device, non_blocking=True)
        level, cells = shape // ANCHORS_PER_CELL, self.side // strides
        first_cell = cells.square().cumsum(0) - cells.square()
        x, y = (centres.long().clamp(0, self.side - 1) // strides[level, None]).unbind(1)
        return (first_cell[level] + y * cells[level] + x) * ANCHORS_PER_CELL + shape % ANCHORS_PER_CELL


def decode(deltas: Tensor, anchors: Tensor) -> Tensor:
    """(..., 4) outputs and their (..., 5) rows of the table, to x1, y1, x2, y2."""
    centres = anchors[..., :2] + deltas[..., :2].sigmoid() * anchors[..., 4:]
    halves = anchors[..., 2:4] * deltas[..., 2:].clamp(max=_LARGEST_LOG_SCALE).exp() / 2
    return torch.cat([centres - halves, centres + halves], dim=-1)


def encode(boxes: Tensor, anchors: Tensor) -> Tensor:
    """The centre's place within the cell, from 0 to 1, and the log of the size over the anchor's."""
    centres, sizes = _centres_and_sizes(boxes)
    return torch.cat([(centres - anchors[:, :2]) / anchors[:, 4:], (sizes / anchors[:, 2:4]).log()], dim=1)


def _centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]


def _at_origin(sizes: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(sizes), sizes], dim=1)
