"""The table of rewrites, and the function that applies them."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from detectron2.layers import DeformConv, ModulatedDeformConv
from torch import nn

from giou_rcnn.speed import convolutions, mask_head, pooler, roi_heads, rpn

Model = TypeVar("Model", bound=nn.Module)

REWRITES: dict[str, Callable[[nn.Module], None]] = {
    "convolutions": convolutions.rewrite,
    "rpn": rpn.rewrite,
    "pooler": pooler.rewrite,
    "roi_heads": roi_heads.rewrite,
    "mask_head": mask_head.rewrite,
}


def accelerate(model: Model, rewrites: Iterable[str] = tuple(REWRITES)) -> Model:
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
