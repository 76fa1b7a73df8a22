"""The table of rewrites, and the function that applies them."""

from collections.abc import Callable, Iterable

from detectron2.layers import DeformConv, ModulatedDeformConv
from torch import nn

from giou_rcnn.speed.modules import convolutions, fpn, mask_head, pooler, roi_heads, rpn

REWRITES: dict[str, Callable[[nn.Module], None]] = {
    "convolutions": convolutions.rewrite,
    "fpn": fpn.rewrite,
    "rpn": rpn.rewrite,
    "pooler": pooler.rewrite,
    "roi_heads": roi_heads.rewrite,
    "mask_head": mask_head.rewrite,
}


def accelerate[Model: nn.Module](model: Model, rewrites: Iterable[str] = tuple(REWRITES)) -> Model:
    """Give the stock modules in `model` faster methods, in place. Other modules stay as they are.

    Call it before wrapping the model in DistributedDataParallel. Export a model that is not accelerated.
    """
    names = list(rewrites)
    if any(isinstance(module, DeformConv | ModulatedDeformConv) for module in model.modules()):
        # Their kernels refuse the channels-last maps that the faster convolutions produce.
        names = [name for name in names if name != "convolutions"]
    for module in model.modules():
        for name in names:
            REWRITES[name](module)
    return model
