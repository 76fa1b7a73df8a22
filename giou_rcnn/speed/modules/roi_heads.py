"""The second stage's sampling and losses with one read from the device, and its predictions in fp32."""

from typing import Any

import torch
from detectron2.layers import cross_entropy
from detectron2.modeling import ROIHeads, StandardROIHeads
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator.proposal_utils import add_ground_truth_to_proposals
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import BitMasks, Boxes, Instances, PolygonMasks, RotatedBoxes
from detectron2.utils.events import get_event_storage
from torch import Tensor

from giou_rcnn.modeling import GIoUOutputLayers
from giou_rcnn.speed.gpu.roi_gather import can_gather
from giou_rcnn.speed.modules.mask_targets import MatchedMasks
from giou_rcnn.speed.modules.sampling import FOREGROUND_COUNT, match, sample
from giou_rcnn.speed.patching import behaves_as, is_known_code, override
from giou_rcnn.speed.precision import autocast
from giou_rcnn.speed.sections import run_section


def rewrite(module: ROIHeads | FastRCNNOutputLayers) -> None:
    if (
        behaves_as(module, ROIHeads, "label_and_sample_proposals", "_sample_proposals")
        and type(module.proposal_matcher) is Matcher
    ):
        override(module, "label_and_sample_proposals", _label_and_sample_proposals)
    if _has_stock_box_branch(module):
        override(module, "_forward_box", _forward_box)
    if behaves_as(module, FastRCNNOutputLayers, "forward"):
        override(module, "forward", _predict_in_fp32)
    # Only some versions of Detectron2 have the sigmoid loss.
    if behaves_as(module, FastRCNNOutputLayers, "losses") and not getattr(module, "use_sigmoid_ce", False):
        override(module, "losses", _losses)


def _has_stock_box_branch(module: ROIHeads) -> bool:
    return (
        behaves_as(module, StandardROIHeads, "_forward_box")
        and not module.train_on_pred_boxes
        and is_known_code(module)  # a predictor of the user's own may read other fields of the proposals
    )


def box_losses_read_nothing(heads: StandardROIHeads) -> bool:
    """Stock's own box loss, and its RoIAlign, would make the host wait for the device."""
    return (
        _has_stock_box_branch(heads)
        and isinstance(heads.box_predictor, GIoUOutputLayers)
        and "losses" in vars(heads.box_predictor)
        and "forward" in vars(heads.box_pooler)
        and can_gather(heads.box_pooler)
    )


@torch.no_grad()
def _label_and_sample_proposals(
    self: ROIHeads, proposals: list[Instances], targets: list[Instances]
) -> list[Instances]:
    if self.proposal_append_gt:
        proposals = add_ground_truth_to_proposals(targets, proposals)
    draws = []
    for candidates, truth in zip(proposals, targets, strict=True):
        matches, labels = match(self.proposal_matcher, truth.gt_boxes, candidates.proposal_boxes)
        if len(truth):
            classes = truth.gt_classes[matches].masked_fill(labels == 0, self.num_classes)
            classes.masked_fill_(labels == -1, -1)
        else:
            classes = torch.full_like(matches, self.num_classes)
        # As in stock, the class decides: an object of class -1 makes its proposals ignored.
        labels = (classes != self.num_classes).long().masked_fill(classes == -1, -1)
        indices, labels = sample(labels, self.batch_size_per_image, self.positive_fraction)
        draws.append((indices, matches, classes, torch.stack([(labels == 1).sum(), (labels == 0).sum()])))
    counts = torch.stack([draw[-1] for draw in draws]).tolist()

    sampled, crops_late = [], is_known_code(self)  # a mask head of the user's own gets stock's masks
    for candidates, truth, (indices, matches, classes, _), count in zip(
        proposals, targets, draws, counts, strict=True
    ):
        indices = indices[: sum(count)]
        chosen = candidates[indices]
        chosen.gt_classes = classes[indices]
        setattr(chosen, FOREGROUND_COUNT, count[0])
        if len(truth):
            matches = matches[indices]
            for name, values in truth.get_fields().items():
                if name.startswith("gt_") and not chosen.has(name):
                    late = crops_late and type(values) in (BitMasks, PolygonMasks)
                    chosen.set(name, MatchedMasks(values, matches) if late else values[matches])
        sampled.append(chosen)

    for kind, per_image in zip(("fg", "bg"), zip(*counts, strict=True), strict=True):
        get_event_storage().put_scalar(f"roi_head/num_{kind}_samples", sum(per_image) / len(per_image))
    return sampled


def _forward_box(self: StandardROIHeads, features: dict[str, Tensor], proposals: list[Instances]) -> Any:
    if not self.training:
        return StandardROIHeads._forward_box(self, features, proposals)
    samples = [(own.proposal_boxes.tensor, own.gt_classes, _target_boxes(own)) for own in proposals]
    return run_section(_box_losses, self, {name: features[name] for name in self.box_in_features}, samples)


def _box_losses(
    heads: StandardROIHeads, features: dict[str, Tensor], samples: list[tuple[Tensor, Tensor, Tensor]]
) -> dict[str, Tensor]:
    kinds = {4: Boxes, 5: RotatedBoxes}
    proposals = [
        Instances(
            (0, 0), proposal_boxes=Boxes(boxes), gt_classes=classes, gt_boxes=kinds[targets.shape[1]](targets)
        )
        for boxes, classes, targets in samples
    ]
    return StandardROIHeads._forward_box(heads, features, proposals)


def _target_boxes(proposals: Instances) -> Tensor:
    return (proposals.gt_boxes if proposals.has("gt_boxes") else proposals.proposal_boxes).tensor


def _predict_in_fp32(self: FastRCNNOutputLayers, x: Tensor) -> tuple[Tensor, Tensor]:
    # In bf16, box deltas keep under three digits and many scores tie.
    with autocast(x.device, torch.float32):
        return FastRCNNOutputLayers.forward(self, x.to(self.bbox_pred.weight.dtype))


def _losses(
    self: FastRCNNOutputLayers, predictions: tuple[Tensor, Tensor], proposals: list[Instances]
) -> dict[str, Tensor]:
    scores, deltas = predictions
    if not len(scores):
        return FastRCNNOutputLayers.losses(self, predictions, proposals)
    classes = torch.cat([own.gt_classes for own in proposals])
    boxes = torch.cat([own.proposal_boxes.tensor for own in proposals])
    targets = torch.cat([_target_boxes(own) for own in proposals])
    _log_accuracy(scores, classes)
    losses = {
        "loss_cls": cross_entropy(scores, classes, reduction="mean"),
        "loss_box_reg": self.box_reg_loss(boxes, targets, deltas, classes),
    }
    return {name: loss * self.loss_weight.get(name, 1.0) for name, loss in losses.items()}


def _log_accuracy(scores: Tensor, classes: Tensor) -> None:
    """Stock's statistics, except that a batch without foreground logs 0 where stock logs nothing."""
    background = scores.shape[1] - 1
    predicted = scores.argmax(dim=1)
    correct, foreground = predicted == classes, (classes >= 0) & (classes < background)
    foreground_count = foreground.sum().clamp(min=1)
    storage = get_event_storage()
    storage.put_scalar("fast_rcnn/cls_accuracy", correct.sum() / len(classes))
    storage.put_scalar("fast_rcnn/fg_cls_accuracy", (correct & foreground).sum() / foreground_count)
    storage.put_scalar(
        "fast_rcnn/false_negative", ((predicted == background) & foreground).sum() / foreground_count
    )
