"""A mask head that computes each RoI's own class alone, and logs without reading from the device."""

from typing import Any

import torch
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.roi_heads.mask_head import MaskRCNNConvUpsampleHead, mask_rcnn_inference
from detectron2.structures import Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn
from torch.nn import functional as F

from giou_rcnn.speed.modules import pooler
from giou_rcnn.speed.modules.convolutions import linear
from giou_rcnn.speed.modules.sampling import FOREGROUND_COUNT
from giou_rcnn.speed.patching import behaves_as, override
from giou_rcnn.speed.pixels import as_rows, pick_rows
from giou_rcnn.speed.precision import at_least_fp32
from giou_rcnn.speed.sections import run_section

# On a GPU, each new number of RoIs costs a choice of kernels and a CUDA graph, so it is rounded up.
ROIS_AT_A_TIME = 32


def rewrite(module: MaskRCNNConvUpsampleHead | StandardROIHeads) -> None:
    if _is_stock_head(module):
        override(module, "forward", _forward)
    elif (
        behaves_as(module, StandardROIHeads, "_forward_mask")
        and module.mask_on
        and module.mask_pooler is not None
        and _is_stock_head(module.mask_head)
    ):
        pooler.keep_channels_last(module.mask_pooler)
        override(module, "_forward_mask", _forward_mask)


def _is_stock_head(module: MaskRCNNConvUpsampleHead) -> bool:
    return (
        behaves_as(module, MaskRCNNConvUpsampleHead, "__init__", "forward", "layers")
        and list(module) == [*module.conv_norm_relus, module.deconv, module.deconv_relu, module.predictor]
        and not module.vis_period
    )


def _forward_mask(self: StandardROIHeads, features: dict[str, Tensor], instances: list[Instances]) -> Any:
    if not self.training or not all(hasattr(own, FOREGROUND_COUNT) for own in instances):
        return StandardROIHeads._forward_mask(self, features, instances)
    # Stock looks for the foreground, for which the host would wait for the device.
    foreground = [own[: getattr(own, FOREGROUND_COUNT)] for own in instances]
    levels = [features[name] for name in self.mask_in_features]
    return self.mask_head(self.mask_pooler(levels, [own.proposal_boxes for own in foreground]), foreground)


def _forward(
    self: MaskRCNNConvUpsampleHead, x: Tensor, instances: list[Instances]
) -> dict[str, Tensor] | list[Instances]:
    if not len(x):
        return MaskRCNNConvUpsampleHead.forward(self, x, instances)
    classes = torch.cat([own.gt_classes if self.training else own.pred_classes for own in instances])
    if self.predictor.out_channels == 1:
        classes = torch.zeros_like(classes)
    if not self.training:
        mask_rcnn_inference(_own_class_logits(self, x, classes)[:, None], instances)
        return instances
    side = 2 * x.shape[-1]
    targets = torch.cat(
        [own.gt_masks.crop_and_resize(own.proposal_boxes.tensor, side) for own in instances if len(own)]
    )
    rois = [x.permute(0, 2, 3, 1), classes, targets, torch.ones_like(classes, dtype=torch.bool)]
    if x.is_cuda and not any(
        isinstance(module, nn.modules.batchnorm._BatchNorm) for module in self.modules()
    ):
        rois = [F.pad(each, (0, 0) * (each.dim() - 1) + (0, -len(x) % ROIS_AT_A_TIME)) for each in rois]
    return run_section(_losses, self, rois[0].permute(0, 3, 1, 2), *rois[1:])


def _losses(
    head: MaskRCNNConvUpsampleHead, x: Tensor, classes: Tensor, targets: Tensor, is_real: Tensor
) -> dict[str, Tensor]:
    logits = _own_class_logits(head, x, classes)
    counted = is_real[:, None, None].expand_as(logits)
    _log_accuracy(logits > 0, targets > 0.5, counted)
    total = F.binary_cross_entropy_with_logits(
        logits, targets.to(logits), counted.to(logits), reduction="sum"
    )
    return {"loss_mask": total / counted.sum() * head.loss_weight}


def _own_class_logits(head: MaskRCNNConvUpsampleHead, x: Tensor, classes: Tensor) -> Tensor:
    """(R, C, H, W) features -> (R, 2 * H, 2 * W) logits."""
    for conv in head.conv_norm_relus:
        x = conv(x)
    rois, _, height, width = x.shape
    # A 2 x 2 transposed convolution of stride 2 maps each pixel to four of its own: a matrix product.
    upsample = head.deconv.weight.permute(2, 3, 1, 0).flatten(0, 2)
    hidden = (
        linear(as_rows(x), upsample, head.deconv.bias.repeat(4)).relu_().view(rois, height * width * 4, -1)
    )
    weight = pick_rows(head.predictor.weight.flatten(1), classes)
    bias = pick_rows(head.predictor.bias[:, None], classes)
    logits = at_least_fp32(hidden @ weight.view(rois, -1, 1)) + bias.view(rois, 1, 1)
    return logits.view(rois, height, width, 2, 2).transpose(2, 3).reshape(rois, 2 * height, 2 * width)


def _log_accuracy(predicted: Tensor, actual: Tensor, counted: Tensor) -> None:
    wrong = (predicted != actual) & counted
    storage = get_event_storage()
    storage.put_scalar("mask_rcnn/accuracy", 1 - wrong.sum() / counted.sum())
    for name, among in (("false_positive", ~actual & counted), ("false_negative", actual)):
        storage.put_scalar(f"mask_rcnn/{name}", (wrong & among).sum() / among.sum().clamp(min=1))
