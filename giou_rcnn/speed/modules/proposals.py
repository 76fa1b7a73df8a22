"""Stock's choice of proposals, decoding only the anchors that reach NMS."""

from typing import NamedTuple

import torch
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torchvision.ops import nms

from giou_rcnn.speed.precision import at_least_fp32


class Candidates(NamedTuple):
    """Each image's K best boxes, in order of falling score, with the unusable ones last."""

    boxes: Tensor  # (N, K, 4)
    scores: Tensor  # (N, K)
    levels: Tensor  # (N, K)
    summary: Tensor  # whether all values are finite, then each image's number of usable boxes


def rank_candidates(rpn: RPN, maps: list[Tensor], anchors: list[Tensor], extents: Tensor) -> Candidates:
    """`extents` are the (N, 2) widths and heights of the images."""
    logits, deltas = rpn.rpn_head(maps)
    per_level = [_top_of_level(rpn, *level) for level in zip(anchors, logits, deltas, strict=True)]
    scores, offsets, origins = (torch.cat(parts, dim=1) for parts in zip(*per_level, strict=True))
    boxes = rpn.box2box_transform.apply_deltas(offsets.flatten(0, 1), origins.flatten(0, 1)).view_as(origins)
    levels = torch.cat([torch.full_like(top[0][0], i, dtype=torch.int64) for i, top in enumerate(per_level)])

    finite = boxes.isfinite().all(dim=2) & scores.isfinite()
    boxes = torch.minimum(boxes.clamp(min=0), extents.repeat(1, 2)[:, None])
    usable = finite & (boxes[..., 2:] - boxes[..., :2] > rpn.min_box_size).all(dim=2)
    scores, order = scores.masked_fill(~usable, -torch.inf).sort(dim=1, descending=True, stable=True)
    summary = torch.cat([finite.all()[None], usable.sum(dim=1)])
    return Candidates(boxes.take_along_dim(order[..., None], dim=1), scores, levels[order], summary)


def top_proposals(rpn: RPN, candidates: Candidates, image_sizes: list[tuple[int, int]]) -> list[Instances]:
    all_finite, *counts = candidates.summary.tolist()
    if rpn.training and not all_finite:
        raise FloatingPointError("Predicted boxes or scores contain Inf/NaN. Training has diverged.")
    proposals = []
    for i, (image_size, count) in enumerate(zip(image_sizes, counts, strict=True)):
        boxes, scores, levels = (values[i, :count] for values in candidates[:3])
        keep = best_after_nms(boxes, scores, levels, rpn.nms_thresh, rpn.post_nms_topk[rpn.training])
        proposals.append(
            Instances(image_size, proposal_boxes=Boxes(boxes[keep]), objectness_logits=scores[keep])
        )
    return proposals


def _top_of_level(rpn: RPN, anchors: Tensor, logits: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The best anchors' scores (N, K), their deltas (N, K, 4) and their boxes (N, K, 4).

    `logits` and `deltas` are the head's maps: (N, A, H, W) and (N, A * 4, H, W).
    """
    images = len(logits)
    logits = at_least_fp32(logits.permute(0, 2, 3, 1).flatten(1))
    scores, top = logits.topk(min(rpn.pre_nms_topk[rpn.training], len(anchors)), dim=1)
    deltas = deltas.permute(0, 2, 3, 1).reshape(images, -1, 4).take_along_dim(top[..., None], dim=1)
    return scores, deltas, anchors[top]


def best_after_nms(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    """`batched_nms(...)[:limit]`, for fp32 boxes in order of falling score."""
    if not len(boxes):
        return groups.new_empty(0)
    if not boxes.is_cpu:
        # Groups are moved apart, as in `batched_nms`, whose blocking copy of the constant 1 is left out.
        return nms(boxes + groups[:, None] * (boxes.max() + 1), scores.float(), threshold)[:limit]
    from giou_rcnn.speed.cpu.nms import suppress_overlaps

    # torchvision's CPU kernel compares each kept box with every later box, one pair at a time.
    return torch.from_numpy(suppress_overlaps(boxes.numpy(), groups.numpy(), threshold, limit))
