"""Feature maps as tables with one row of channels per pixel, which is what channels-last memory holds."""

import torch
from torch import Tensor
from torch.nn import functional as F

from giou_rcnn.speed.transfers import integers_on


def as_rows(maps: Tensor) -> Tensor:
    """(N, C, H, W) -> (N * H * W, C). A view, if `maps` is channels-last."""
    return maps.permute(0, 2, 3, 1).flatten(0, 2)


def as_maps(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The inverse of `as_rows`, for maps of the given shape."""
    images, channels, height, width = shape
    return rows.view(images, height, width, channels).permute(0, 3, 1, 2)


def stack_levels(levels: list[Tensor]) -> Tensor:
    """The rows of every level, one level after another."""
    rows = [as_rows(level) for level in levels]
    return rows[0].contiguous() if len(rows) == 1 else torch.cat(rows)


def level_layout(levels: list[Tensor]) -> Tensor:
    """(L, 3): the first row of each level in `stack_levels`, its height and its width."""
    layout: list[int] = []
    first_row = 0
    for level in levels:
        images, _, height, width = level.shape
        layout += first_row, height, width
        first_row += images * height * width
    return integers_on(levels[0].device, layout).view(-1, 3)


def pick_rows(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]` of a matrix, by the operator whose gradient adds in a fixed order on that device."""
    return F.embedding(rows, table) if table.is_cuda else table.index_select(0, rows)
