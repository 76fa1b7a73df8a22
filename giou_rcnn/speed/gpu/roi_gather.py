"""RoIAlign as a weighted sum of rows of pixels, for a GPU.

Unlike torchvision's kernel, it reads channels-last maps of any type as they are, takes all levels at once
without a read from the device, and adds up its gradient in a fixed order.
"""

import torch
from detectron2.modeling.poolers import ROIPooler
from torch import Tensor
from torch.nn import functional as F

from giou_rcnn.speed.pixels import as_maps, level_layout, stack_levels


def can_gather(pooler: ROIPooler) -> bool:
    """With a sampling ratio of 0, the number of samples depends on each box."""
    return pooler.level_poolers[0].sampling_ratio > 0 and len(set(pooler.output_size)) == 1


def gather(pooler: ROIPooler, maps: list[Tensor], boxes: Tensor, images: Tensor, levels: Tensor) -> Tensor:
    """RoI r is `boxes[r]`, in image `images[r]` of `maps[levels[r]]`."""
    align, bins = pooler.level_poolers[0], pooler.output_size[0]
    layout = level_layout(maps)[levels]
    first_row, height, width = layout.unbind(1)
    corners = boxes.to(torch.promote_types(maps[0].dtype, torch.float32))
    corners = corners / (2 ** (levels[:, None] + pooler.min_level)) - 0.5 * align.aligned
    start, length = corners[:, :2], corners[:, 2:] - corners[:, :2]
    pixels, weights = _taps(
        start,
        length if align.aligned else length.clamp(min=1),
        layout[:, 1:].flip(1),
        bins,
        align.sampling_ratio,
    )
    lines = (first_row + images * height * width)[:, None, None] + pixels[:, 1] * width[:, None, None]
    # (RoI, bin's row, bin's column, tap's row, tap's column)
    rows = lines[:, :, None, :, None] + pixels[:, 0, None, :, None, :]
    shares = (weights[:, 1, :, None, :, None] * weights[:, 0, None, :, None, :]).to(maps[0].dtype)
    rows, shares = (each.flatten(3).flatten(0, 2) for each in (rows, shares))
    pooled = F.embedding_bag(rows, stack_levels(maps), per_sample_weights=shares, mode="sum")
    return as_maps(pooled, (len(boxes), pooled.shape[1], bins, bins))


def _taps(start: Tensor, length: Tensor, size: Tensor, bins: int, samples: int) -> tuple[Tensor, Tensor]:
    """From (R, 2) along x and y, to the pixels that each bin reads and their weights: (R, 2, bins, taps)."""
    places = torch.arange(0.5, bins * samples, dtype=start.dtype, device=start.device) / (bins * samples)
    points, size = start[..., None] + length[..., None] * places, size[..., None]
    inside, last = (points >= -1) & (points <= size), size - 1
    # A box of a diverged model must not turn into an index outside the map.
    points = torch.minimum(points.where(inside, 0).clamp(min=0), last)
    before, fraction = points.long(), points.frac()
    pixels = torch.stack([before, torch.minimum(before + 1, last)], dim=-1)
    weights = torch.stack([1 - fraction, fraction], dim=-1) * inside[..., None] / samples
    return pixels.view(len(start), 2, bins, -1), weights.view(len(start), 2, bins, -1)
