"""RoIAlign over all pyramid levels at once, with box coordinates that are never rounded."""

import numpy as np
import torch
from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor, nn

from giou_rcnn.speed.loops import can_loop_over
from giou_rcnn.speed.patching import behaves_as, override
from giou_rcnn.speed.precision import at_least_fp32, autocast
from giou_rcnn.speed.roi_align import RoIAlign, sample_axis


def rewrite(module: nn.Module) -> None:
    if behaves_as(module, ROIPooler, "forward") and all(
        behaves_as(child, ROIAlign, "forward") for child in module.get_submodule("level_poolers").children()
    ):
        override(module, "forward", _pool)


def keep_channels_last(module: nn.Module) -> None:
    """For a pooler whose head would only change stock's layout back."""
    vars(module)["stays_channels_last"] = True


def pool_with_stock_kernel(pooler: ROIPooler, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
    """On fp32 maps, because stock casts the boxes to the maps' type."""
    with autocast(x[0].device, torch.float32):
        return ROIPooler.forward(pooler, [at_least_fp32(level) for level in x], box_lists).to(x[0].dtype)


def _pool(self: ROIPooler, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
    if not any(len(boxes) for boxes in box_lists):
        # Still a function of every level, so that each receives a gradient as in stock.
        nothing = torch.stack([level[:0].sum() for level in x]).sum().to(x[0].dtype)
        return nothing.expand(0, x[0].shape[1], *self.output_size)
    if not can_loop_over(x[0]):
        return pool_with_stock_kernel(self, x, box_lists)
    assert len(x) == len(self.level_poolers) and len(x[0]) == len(box_lists), "Maps and boxes do not match"
    align = self.level_poolers[0]
    images = np.repeat(np.arange(len(box_lists)), [len(boxes) for boxes in box_lists])
    levels = (
        assign_boxes_to_levels(
            box_lists, self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        )
        .clamp(0, len(x) - 1)
        .numpy()
    )
    heights, widths = np.array([level.shape[2:] for level in x])[levels].T.copy()

    # A box of a diverged model must not turn into an index outside the map.
    boxes = torch.cat([boxes.tensor.detach() for boxes in box_lists]).nan_to_num(0, 0, 0).double().numpy()
    left, top, right, bottom = boxes.T.copy() / 2 ** (levels + self.min_level) - (0.5 if align.aligned else 0)
    shortest, (down, across) = -np.inf if align.aligned else 1, self.output_size
    y_axis = sample_axis(top, (bottom - top).clip(shortest), heights, down, align.sampling_ratio)
    x_axis = sample_axis(left, (right - left).clip(shortest), widths, across, align.sampling_ratio)
    pooled = RoIAlign.apply(levels, images, y_axis, x_axis, *x)
    # Otherwise stock's layout, since a head that is not rewritten may take views of it.
    return pooled if getattr(self, "stays_channels_last", False) else pooled.contiguous()
