"""An RPN that back-propagates only through the anchors that its loss samples.

The head runs over every pixel without gradient, to make proposals, and again with gradient on the
3 x 3 patches under the sampled anchors.
"""

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import get_event_storage
from fvcore.nn import smooth_l1_loss
from torch import Tensor, nn
from torch.nn import functional as F

from giou_rcnn.modeling.rcnn.box_deltas import box_deltas
from giou_rcnn.ops import OVERLAP_LOSSES
from giou_rcnn.speed.modules.convolutions import linear
from giou_rcnn.speed.modules.proposals import Candidates, rank_candidates, top_proposals
from giou_rcnn.speed.modules.sampling import match, sample
from giou_rcnn.speed.patching import behaves_as, override
from giou_rcnn.speed.pixels import level_layout, pick_rows, stack_levels
from giou_rcnn.speed.precision import at_least_fp32, autocast
from giou_rcnn.speed.sections import run_section
from giou_rcnn.speed.transfers import to_device

_REPLACED = (
    "forward",
    "label_and_sample_anchors",
    "_subsample_labels",
    "losses",
    "predict_proposals",
    "_decode_proposals",
)


def rewrite(module: RPN) -> None:
    if (
        behaves_as(module, RPN, *_REPLACED)
        and type(module.anchor_matcher) is Matcher
        and behaves_as(module.rpn_head, StandardRPNHead, "forward", "_get_rpn_conv")
        and isinstance(module.rpn_head.conv, nn.Conv2d)
        and type(module.box2box_transform) is Box2BoxTransform
        and module.box_reg_loss_type in ("smooth_l1", *OVERLAP_LOSSES)
    ):
        override(module, "forward", _forward)


def _forward(
    self: RPN, images: ImageList, features: dict[str, Tensor], gt_instances: list[Instances] | None = None
) -> tuple[list[Instances], dict[str, Tensor]]:
    levels = [features[name] for name in self.in_features]
    anchors = [level.tensor for level in self.anchor_generator(levels)]
    extents = to_device(torch.tensor([size[::-1] for size in images.image_sizes]), levels[0].device)
    if self.training:
        assert gt_instances is not None, "RPN requires gt_instances in training!"
        every_anchor = Boxes(torch.cat(anchors))
        samples = [_sample_anchors(self, every_anchor, truth) for truth in gt_instances]
        drawn = [torch.stack(parts) for parts in zip(*samples, strict=True)]
        losses, candidates = run_section(_losses_and_candidates, self, levels, anchors, extents, drawn)
    else:
        with torch.no_grad():
            losses, candidates = {}, rank_candidates(self, levels, anchors, extents)
    return top_proposals(self, candidates, images.image_sizes), losses


def _losses_and_candidates(
    rpn: RPN, levels: list[Tensor], anchors: list[Tensor], extents: Tensor, drawn: list[Tensor]
) -> tuple[dict[str, Tensor], Candidates]:
    # Before the pass without gradient: autocast would cache that pass's casts of the weights.
    losses = _losses(rpn, levels, torch.cat(anchors), *drawn)
    with torch.no_grad():
        return losses, rank_candidates(rpn, levels, anchors, extents)


def _sample_anchors(rpn: RPN, anchors: Boxes, truth: Instances) -> tuple[Tensor, Tensor, Tensor]:
    """The indices of one image's sampled anchors, their labels, and the boxes that they match."""
    matches, labels = match(rpn.anchor_matcher, truth.gt_boxes, anchors)
    if rpn.anchor_boundary_thresh >= 0:
        labels.masked_fill_(~anchors.inside_box(truth.image_size, rpn.anchor_boundary_thresh), -1)
    indices, labels = sample(labels, rpn.batch_size_per_image, rpn.positive_fraction)
    return indices, labels, truth.gt_boxes.tensor[matches[indices]] if len(truth) else anchors.tensor[indices]


def _losses(
    rpn: RPN, levels: list[Tensor], anchors: Tensor, indices: Tensor, labels: Tensor, targets: Tensor
) -> dict[str, Tensor]:
    images = len(indices)
    logits, deltas = _predict_at(rpn.rpn_head, levels, indices)
    labels, anchors = labels.flatten(), anchors[indices.flatten()]
    positive = labels == 1

    storage = get_event_storage()
    storage.put_scalar("rpn/num_pos_anchors", positive.sum() / images)
    storage.put_scalar("rpn/num_neg_anchors", (labels == 0).sum() / images)

    objectness = F.binary_cross_entropy_with_logits(
        logits, positive.to(logits.dtype), weight=(labels >= 0).to(logits.dtype), reduction="sum"
    )
    # An anchor that is not positive predicts itself and is its own target, so it adds no loss.
    deltas, targets = (
        deltas.where(positive[:, None], 0),
        targets.flatten(0, 1).where(positive[:, None], anchors),
    )
    transform = rpn.box2box_transform
    if rpn.box_reg_loss_type == "smooth_l1":
        localization = smooth_l1_loss(
            deltas, box_deltas(transform, anchors, targets), rpn.smooth_l1_beta, "sum"
        )
    else:
        localization = OVERLAP_LOSSES[rpn.box_reg_loss_type](
            transform.apply_deltas(deltas, anchors), targets, "sum"
        )
    normalizer = rpn.batch_size_per_image * images
    losses = {"loss_rpn_cls": objectness, "loss_rpn_loc": localization}
    return {name: loss / normalizer * rpn.loss_weight.get(name, 1.0) for name, loss in losses.items()}


def _predict_at(head: StandardRPNHead, levels: list[Tensor], anchors: Tensor) -> tuple[Tensor, Tensor]:
    """The logits (N * S,) and deltas (N * S, 4) of the anchors with the given (N, S) indices."""
    per_pixel = head.objectness_logits.out_channels
    patches = _patches(levels, anchors // per_pixel)
    hidden = at_least_fp32(linear(patches, head.conv.weight.movedim(1, 3).flatten(1), head.conv.bias).relu())
    with autocast(hidden.device, torch.float32):
        logits, deltas = (
            F.linear(hidden, layer.weight.flatten(1), layer.bias).view(len(hidden), per_pixel, -1)
            for layer in (head.objectness_logits, head.anchor_deltas)
        )
    own = (anchors % per_pixel).view(-1, 1, 1)
    return logits.take_along_dim(own, dim=1).flatten(), deltas.take_along_dim(own, dim=1).flatten(1)


def _patches(levels: list[Tensor], pixels: Tensor) -> Tensor:
    """(N * S, 9 * C): the zero-padded patches around (N, S) pixels, numbered through one image's levels."""
    images, device = len(pixels), pixels.device
    layout = level_layout(levels)
    level = torch.bucketize(pixels * images, layout[:, 0].contiguous(), right=True) - 1
    first_row, height, width = layout[level][..., None].unbind(2)
    pixel = pixels[..., None] - first_row // images
    tap = torch.arange(9, device=device)
    y, x = pixel // width + tap // 3 - 1, pixel % width + tap % 3 - 1
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    image = torch.arange(images, device=device)[:, None, None]
    rows = (first_row + (image * height + y) * width + x).where(inside, 0).flatten()
    patches = pick_rows(stack_levels(levels), rows).masked_fill_(~inside.view(-1, 1), 0)
    return patches.view(pixels.numel(), -1)
