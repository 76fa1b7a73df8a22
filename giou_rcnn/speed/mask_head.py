"""A mask head that computes each RoI's own class alone, and logs without reading from the device."""

import torch
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.roi_heads.mask_head import MaskRCNNConvUpsampleHead, mask_rcnn_inference
from detectron2.structures import Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor
from torch.nn import functional as F

from giou_rcnn.speed import pooler
from giou_rcnn.speed.convolutions import linear
from giou_rcnn.speed.patching import behaves_as, override
from giou_rcnn.speed.pixels import as_rows
from giou_rcnn.speed.precision import at_least_fp32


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


def _is_stock_head(module: MaskRCNNConvUpsampleHead) -> bool:
    return (
        behaves_as(module, MaskRCNNConvUpsampleHead, "__init__", "forward", "layers")
        and list(module) == [*module.conv_norm_relus, module.deconv, module.deconv_relu, module.predictor]
        and not module.vis_period
    )


def _forward(
    self: MaskRCNNConvUpsampleHead, x: Tensor, instances: list[Instances]
) -> dict[str, Tensor] | list[Instances]:
    if not len(x):
        return MaskRCNNConvUpsampleHead.forward(self, x, instances)
    classes = torch.cat([own.gt_classes if self.training else own.pred_classes for own in instances])
    logits = _own_class_logits(
        self, x, classes if self.predictor.out_channels > 1 else torch.zeros_like(classes)
    )
    if not self.training:
        mask_rcnn_inference(logits[:, None], instances)
        return instances
    side = logits.shape[-1]
    targets = torch.cat(
        [own.gt_masks.crop_and_resize(own.proposal_boxes.tensor, side) for own in instances if len(own)]
    )
    _log_accuracy(logits > 0, targets > 0.5)
    return {"loss_mask": F.binary_cross_entropy_with_logits(logits, targets.to(logits)) * self.loss_weight}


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
    # index_select, because the gradient of plain indexing adds in no fixed order on a CPU.
    weight, bias = (
        values.index_select(0, classes) for values in (head.predictor.weight, head.predictor.bias)
    )
    logits = at_least_fp32(hidden @ weight.view(rois, -1, 1)) + bias.view(rois, 1, 1)
    return logits.view(rois, height, width, 2, 2).transpose(2, 3).reshape(rois, 2 * height, 2 * width)


def _log_accuracy(predicted: Tensor, actual: Tensor) -> None:
    wrong = predicted != actual
    storage = get_event_storage()
    storage.put_scalar("mask_rcnn/accuracy", 1 - wrong.sum() / wrong.numel())
    for name, among in (("false_positive", ~actual), ("false_negative", actual)):
        storage.put_scalar(f"mask_rcnn/{name}", (wrong & among).sum() / among.sum().clamp(min=1))
