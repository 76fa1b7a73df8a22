"""The temporary attributes of a model in each training step, while the trainer alone changes its weights."""

from collections.abc import Callable
from functools import lru_cache

import torch
from detectron2.layers import FrozenBatchNorm2d, NaiveSyncBatchNorm
from detectron2.modeling import FPN, StandardROIHeads
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads.mask_head import MaskRCNNConvUpsampleHead
from detectron2.structures import Boxes
from torch import Tensor, nn

from giou_rcnn.speed.gpu.graphs import SectionGraphs
from giou_rcnn.speed.modules import roi_heads
from giou_rcnn.speed.modules.convolutions import FOLDED_NORM, is_stock_conv, scale_and_shift
from giou_rcnn.speed.patching import is_known_code
from giou_rcnn.speed.sections import RUNNER
from giou_rcnn.speed.temporary import Attributes, TemporaryAttributes

REMEMBERED_SHAPES = 32  # the anchors of an 800 x 1333 image take 4 MB


def folded_norms(model: nn.Module, dtype: torch.dtype) -> TemporaryAttributes:
    """Each frozen norm's scale and shift, which a layer would otherwise work out on every call."""
    attributes: dict[nn.Module, Attributes] = {}
    for conv in model.modules():
        if is_stock_conv(conv) and type(conv.norm) is FrozenBatchNorm2d and conv.bias is None:
            scale, shift = scale_and_shift(conv.norm, None)
            # cuDNN wants the shift in the maps' type; the CPU's kernels add it in fp32.
            attributes[conv] = {FOLDED_NORM: (scale, shift.to(dtype) if shift.is_cuda else shift)}
    return attributes


def remembered_anchors(model: nn.Module) -> TemporaryAttributes:
    """For a GPU, where laying out the anchors takes dozens of launches."""
    return {
        generator: {"forward": _remembering(generator)}
        for generator in model.modules()
        if type(generator) is DefaultAnchorGenerator
    }


def _remembering(generator: DefaultAnchorGenerator) -> Callable[[list[Tensor]], list[Boxes]]:
    for_sizes = lru_cache(REMEMBERED_SHAPES)(generator._grid_anchors)
    return lambda maps: [Boxes(level) for level in for_sizes(tuple(each.shape[-2:] for each in maps))]


def graph_runners(model: nn.Module, device: torch.device) -> TemporaryAttributes:
    """For a model on a GPU, in a job of one process."""
    modules = list(model.modules())
    if not is_known_code(model) or any(isinstance(m, nn.SyncBatchNorm | NaiveSyncBatchNorm) for m in modules):
        return {}
    return {m: {RUNNER: SectionGraphs(m, device)} for m in modules if _has_recordable_section(m)}


def _has_recordable_section(module: nn.Module) -> bool:
    if isinstance(module, StandardROIHeads):
        return roi_heads.box_losses_read_nothing(module)
    return isinstance(module, FPN | RPN | MaskRCNNConvUpsampleHead) and any(
        parameter.requires_grad for parameter in module.parameters()
    )


def compiled_runners(model: nn.Module) -> TemporaryAttributes:
    """The backbone and FPN through `torch.compile`."""
    runner = torch.compile(lambda function, *arguments: function(*arguments))
    return {module: {RUNNER: runner} for module in model.modules() if isinstance(module, FPN)}
