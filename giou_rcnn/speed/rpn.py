"""An RPN that back-propagates only through the anchors that its loss samples.

The head runs over every pixel without gradient, to make proposals, and again with gradient on the
3 x 3 patches under the sampled anchors.
"""

import torch
from detectron2.modeling.box_regression import _dense_box_regression_loss
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn
from torch.nn import functional as F

from giou_rcnn.speed.convolutions import linear
from giou_rcnn.speed.patching import behaves_as, override
from giou_rcnn.speed.pixels import level_layout, stack_levels
from giou_rcnn.speed.precision import at_least_fp32, autocast
from giou_rcnn.speed.proposals import top_proposals
from giou_rcnn.speed.sampling import match, sample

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
    ):
        override(module, "forward", _forward)


def _forward(
    self: RPN, images: ImageList, features: dict[str, Tensor], gt_instances: list[Instances] | None = None
) -> tuple[list[Instances], dict[str, Tensor]]:
    levels = [features[name] for name in self.in_features]
    anchors = self.anchor_generator(levels)
    losses = {}
    if self.training:
        assert gt_instances is not None, "RPN requires gt_instances in training!"
        # Before the pass without gradient: autocast would cache that pass's casts of the weights.
        losses = _losses(self, levels, Boxes.cat(anchors), gt_instances)
    with torch.no_grad():
        logits, deltas = self.rpn_head(levels)
        return top_proposals(self, anchors, logits, deltas, images.image_sizes), losses


def _sample_anchors(rpn: RPN, anchors: Boxes, truth: Instances) -> tuple[Tensor, Tensor, Tensor]:
    """The indices of one image's sampled anchors, their labels, and the boxes that they match."""
    matches, labels = match(rpn.anchor_matcher, truth.gt_boxes, anchors)
    if rpn.anchor_boundary_thresh >= 0:
        labels.masked_fill_(~anchors.inside_box(truth.image_size, rpn.anchor_boundary_thresh), -1)
    indices, labels = sample(labels, rpn.batch_size_per_image, rpn.positive_fraction)
    return indices, labels, truth.gt_boxes.tensor[matches[indices]] if len(truth) else anchors.tensor[indices]


def _losses(rpn: RPN, levels: list[Tensor], anchors: Boxes, truths: list[Instances]) -> dict[str, Tensor]:
    samples = [_sample_anchors(rpn, anchors, truth) for truth in truths]
    indices, labels, targets = (torch.stack(parts) for parts in zip(*samples, strict=True))
    logits, deltas = _predict_at(rpn.rpn_head, levels, indices)
    labels, sampled_anchors = labels.flatten(), anchors.tensor[indices.flatten()]
    positive = labels == 1

    storage = get_event_storage()
    storage.put_scalar("rpn/num_pos_anchors", positive.sum() / len(truths))
    storage.put_scalar("rpn/num_neg_anchors", (labels == 0).sum() / len(truths))

    objectness = F.binary_cross_entropy_with_logits(
        logits, positive.to(logits.dtype), weight=(labels >= 0).to(logits.dtype), reduction="sum"
    )
    # An anchor that is not positive predicts itself and is its own target, so it adds no loss.
    localization = _dense_box_regression_loss(
        [Boxes(sampled_anchors)],
        rpn.box2box_transform,
        [deltas.where(positive[:, None], 0)[None]],
        [targets.flatten(0, 1).where(positive[:, None], sampled_anchors)],
        ...,
        box_reg_loss_type=rpn.box_reg_loss_type,
        smooth_l1_beta=rpn.smooth_l1_beta,
    )
    normalizer = rpn.batch_size_per_image * len(truths)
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
    # index_select, because the gradient of plain indexing adds in no fixed order on a CPU.
    patches = stack_levels(levels).index_select(0, rows).masked_fill_(~inside.view(-1, 1), 0)
    return patches.view(pixels.numel(), -1)
