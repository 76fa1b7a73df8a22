"""Non-maximum suppression by rotated IoU, in plain torch that traces."""

import torch
from torch import Tensor

from giou_rcnn.modeling.rotated.boxes import upright_around
from giou_rcnn.ops import RotatedOverlap


def rotated_nms(boxes: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """The positions of the boxes that stay, of (N, 5) in order of falling score."""
    x1, y1, x2, y2 = upright_around(boxes).unbind(1)
    areas, places = boxes[:, 2] * boxes[:, 3], torch.arange(boxes.size(0), device=boxes.device)
    width = (torch.minimum(x2[:, None], x2) - torch.maximum(x1[:, None], x1)).clamp(min=0)
    height = (torch.minimum(y2[:, None], y2) - torch.maximum(y1[:, None], y1)).clamp(min=0)
    most_shared = torch.minimum(width * height, torch.minimum(areas[:, None], areas))
    could_overlap = most_shared > threshold * (areas[:, None] + areas - most_shared)
    rivals = could_overlap & (classes[:, None] == classes) & (places[:, None] < places)
    better, worse = rivals.nonzero().unbind(1)
    # With a spare pair, since onnxruntime can fail on none.
    first, second = (torch.cat([boxes[side], boxes.new_ones(1, 5)]) for side in (better, worse))
    overlapping = (RotatedOverlap(first, second).iou()[:-1] > threshold).nonzero()[:, 0]
    return _survivors(better[overlapping], worse[overlapping], torch.ones_like(places)).nonzero()[:, 0]


@torch.jit.script_if_tracing
def _survivors(better: Tensor, worse: Tensor, everyone: Tensor) -> Tensor:
    """Greedy suppression as a fixed point. Each round settles one more link of every chain of rivals."""
    kept, changed = everyone, better.size(0) > 0
    while changed:
        now = (torch.zeros_like(kept).scatter_add(0, worse, kept.index_select(0, better)) == 0).long()
        changed = bool((now - kept).abs().sum() > 0)
        kept = now
    return kept
