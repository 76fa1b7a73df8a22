"""RoIAlign over all pyramid levels at once, with box coordinates that are never rounded."""

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor, nn

from giou_rcnn.speed.cpu import can_loop_over
from giou_rcnn.speed.gpu.roi_gather import can_gather, gather
from giou_rcnn.speed.patching import behaves_as, override
from giou_rcnn.speed.precision import at_least_fp32, autocast


def rewrite(module: nn.Module) -> None:
    if behaves_as(module, ROIPooler, "forward") and all(
        behaves_as(child, ROIAlign, "forward") for child in module.get_submodule("level_poolers").children()
    ):
        override(module, "forward", _pool)


def keep_channels_last(module: nn.Module) -> None:
    """For a pooler whose head would only change stock's layout back."""
    vars(module)["stays_channels_last"] = True


def _pool(self: ROIPooler, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
    if not any(len(boxes) for boxes in box_lists):
        # Still a function of every level, so that each receives a gradient as in stock.
        nothing = torch.stack([level[:0].sum() for level in x]).sum().to(x[0].dtype)
        return nothing.expand(0, x[0].shape[1], *self.output_size)
    assert len(x) == len(self.level_poolers), "There must be one map for each level"
    assert all(len(level) == len(box_lists) for level in x), "There must be one list of boxes for each image"
    boxes = torch.cat([boxes.tensor.detach() for boxes in box_lists])
    images = torch.cat([boxes.new_full((len(own),), i, dtype=torch.int64) for i, own in enumerate(box_lists)])
    levels = assign_boxes_to_levels(
        [Boxes(boxes)], self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
    ).clamp(0, len(x) - 1)
    if can_loop_over(x[0]):
        from giou_rcnn.speed.cpu.roi_align import pool

        # A box of a diverged model must not turn into an index outside the map.
        finite = boxes.nan_to_num(0, 0, 0).double()
        pooled = pool(self, x, finite.numpy(), images.numpy(), levels.numpy())
    else:
        pooled = (gather if can_gather(self) else _with_stock_kernel)(self, x, boxes, images, levels)
    # Otherwise stock's layout, since a head that is not rewritten may take views of it.
    return pooled if getattr(self, "stays_channels_last", False) else pooled.contiguous()


def _with_stock_kernel(
    pooler: ROIPooler, x: list[Tensor], boxes: Tensor, images: Tensor, levels: Tensor
) -> Tensor:
    """With one read from the device, and on fp32 maps, because stock casts the boxes to the maps' type."""
    order = levels.argsort(stable=True)
    counts = (levels[:, None] == torch.arange(len(x), device=levels.device)).sum(0).tolist()
    rois = torch.cat([images[:, None], boxes], dim=1)[order].split(counts)
    with autocast(x[0].device, torch.float32):
        pooled = [
            align(at_least_fp32(level), own).to(x[0].dtype)
            for align, level, own in zip(pooler.level_poolers, x, rois, strict=True)
        ]
    return torch.cat(pooled).index_select(0, order.argsort())
