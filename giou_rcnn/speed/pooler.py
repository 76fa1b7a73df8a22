"""RoIAlign over all pyramid levels as one weighted gather.

A bin's value is a weighted sum over a small rectangle of pixels, and each weight is the product of one
factor for the row and one for the column.
"""

from typing import NamedTuple

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor, nn

from giou_rcnn.speed.gather import WeightedGather, starts_of
from giou_rcnn.speed.patching import behaves_as, override
from giou_rcnn.speed.pixels import as_maps, level_layout
from giou_rcnn.speed.precision import at_least_fp32, autocast


def rewrite(module: nn.Module) -> None:
    if behaves_as(module, ROIPooler, "forward") and all(
        behaves_as(child, ROIAlign, "forward") for child in module.get_submodule("level_poolers").children()
    ):
        override(module, "forward", _pool)


def keep_channels_last(module: nn.Module) -> None:
    """For a pooler whose head would only change stock's layout back."""
    vars(module)["stays_channels_last"] = True


class _Axis:
    """The sample points of R RoIs with B bins each, along one axis."""

    def __init__(self, start: Tensor, length: Tensor, bins: int, size: Tensor, sampling_ratio: int) -> None:
        bin_length = (length / bins)[:, None]
        self.samples = (
            torch.full_like(bin_length, sampling_ratio) if sampling_ratio > 0 else bin_length.ceil()
        )
        self.spacing = bin_length / self.samples.clamp(min=1)
        self.edges = start[:, None] + torch.arange(bins, device=start.device) * bin_length
        self.size = size[:, None].to(start.dtype)
        ends = self._clamp(self.edges + 0.5 * self.spacing), self._clamp(self._point(self.samples - 1))
        # (R, B): the first pixel that a bin reads, and how many it reads.
        self.first = torch.minimum(*ends).int()
        self.count = torch.maximum(*ends).ceil().int() - self.first + 1

    def _point(self, sample: Tensor) -> Tensor:
        return self.edges + (sample + 0.5) * self.spacing

    def _clamp(self, points: Tensor) -> Tensor:
        return points.clamp(min=0).minimum(self.size - 1)

    def weights(self, most_samples: int, most_pixels: int) -> Tensor:
        """(R, B, most_pixels + 1): the weight of each pixel from `first` on."""
        sample = torch.arange(most_samples, device=self.edges.device)[:, None, None]
        points = self._point(sample)
        used = (sample < self.samples) & (points >= -1) & (points <= self.size)
        share = (used / self.samples.clamp(min=1)).permute(1, 2, 0)
        offset = (self._clamp(points) - self.first).clamp(0, most_pixels - 1).permute(1, 2, 0)
        below, fraction = offset.long(), offset.frac()
        weights = points.new_zeros(*self.first.shape, most_pixels + 1)
        return weights.scatter_add_(2, below, share * (1 - fraction)).scatter_add_(
            2, below + 1, share * fraction
        )


class _Entries(NamedTuple):
    rows: Tensor
    weights: Tensor
    starts: Tensor
    bins: Tensor


def _entries(y: _Axis, x: _Axis, first_row: Tensor, width: Tensor) -> _Entries:
    """One entry for each pixel of each bin. `first_row` and `width` place each RoI's map in the table."""
    counts = y.count[:, :, None] * x.count[:, None]
    starts = starts_of(counts.flatten())
    sizes = [starts[-1], y.samples.max(), y.count.max(), x.samples.max(), x.count.max()]
    total, y_samples, y_pixels, x_samples, x_pixels = torch.stack([size.int() for size in sizes]).tolist()
    y_weights, x_weights = y.weights(max(y_samples, 1), y_pixels), x.weights(max(x_samples, 1), x_pixels)
    bins = torch.repeat_interleave(counts.flatten(), output_size=total)

    def per_entry(per_bin: Tensor) -> Tensor:
        return per_bin.int().expand_as(counts).flatten().index_select(0, bins)

    def first_weight(axis: _Axis, weights: Tensor) -> Tensor:
        return torch.arange(0, weights.numel(), weights.shape[2], device=bins.device).view_as(axis.first)

    place = torch.arange(total, dtype=bins.dtype, device=bins.device) - starts.index_select(0, bins)
    columns = per_entry(x.count[:, None])
    down = place.div(columns, rounding_mode="trunc")
    across = place - down * columns
    weights = y_weights.flatten().index_select(0, per_entry(first_weight(y, y_weights)[:, :, None]) + down)
    weights *= x_weights.flatten().index_select(0, per_entry(first_weight(x, x_weights)[:, None]) + across)
    corner = (first_row[:, None] + y.first * width[:, None])[:, :, None] + x.first[:, None]
    return _Entries(
        per_entry(corner) + down * per_entry(width[:, None, None]) + across, weights, starts, bins
    )


def pool_with_stock_kernel(pooler: ROIPooler, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
    """On fp32 maps, because stock casts the boxes to the maps' type."""
    with autocast(x[0].device, torch.float32):
        return ROIPooler.forward(pooler, [at_least_fp32(level) for level in x], box_lists).to(x[0].dtype)


def _pool(self: ROIPooler, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
    if not any(len(boxes) for boxes in box_lists):
        # Still a function of every level, so that each receives a gradient as in stock.
        nothing = torch.stack([level[:0].sum() for level in x]).sum().to(x[0].dtype)
        return nothing.expand(0, x[0].shape[1], *self.output_size)
    if x[0].device.type != "cpu":  # the gather is known to beat only torchvision's CPU kernel
        return pool_with_stock_kernel(self, x, box_lists)
    align = self.level_poolers[0]
    boxes = torch.cat([boxes.tensor.detach() for boxes in box_lists])
    image = torch.cat([boxes.new_full((len(own),), i, dtype=torch.int64) for i, own in enumerate(box_lists)])
    level = assign_boxes_to_levels(
        box_lists, self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
    ).clamp(0, len(x) - 1)
    first_row, height, width = level_layout(x)[level].unbind(1)

    # A box of a diverged model must not turn into an index outside the table.
    boxes = boxes.nan_to_num(0, 0, 0).to(torch.promote_types(x[0].dtype, torch.float32))
    boxes = boxes / (1 << (level + self.min_level))[:, None] - (0.5 if align.aligned else 0)
    lengths = boxes[:, 2:] - boxes[:, :2]
    if not align.aligned:
        lengths = lengths.clamp(min=1)
    y_axis = _Axis(boxes[:, 1], lengths[:, 1], self.output_size[0], height, align.sampling_ratio)
    x_axis = _Axis(boxes[:, 0], lengths[:, 0], self.output_size[1], width, align.sampling_ratio)
    pooled = WeightedGather.apply(*_entries(y_axis, x_axis, first_row + image * height * width, width), *x)
    pooled = as_maps(pooled, (len(boxes), pooled.shape[1], *self.output_size))
    # Otherwise stock's layout, since a head that is not rewritten may take views of it.
    return pooled if getattr(self, "stays_channels_last", False) else pooled.contiguous()
