"""Stock's SGD, with the whole update made in one pass over the parameters."""

from functools import partial
from typing import Any

import torch
from detectron2 import solver
from detectron2.config import CfgNode
from torch import nn


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    unclipped, clipping = cfg.clone(), cfg.SOLVER.CLIP_GRADIENTS
    clips_norms = clipping.ENABLED and clipping.CLIP_TYPE == "norm"
    unclipped.defrost()
    unclipped.SOLVER.CLIP_GRADIENTS.ENABLED = clipping.ENABLED and not clips_norms
    optimizer = solver.build_optimizer(unclipped, model)
    if clips_norms:
        optimizer.register_step_pre_hook(partial(clip_each_norm, clipping.CLIP_VALUE, clipping.NORM_TYPE))
    # Set on the groups, not through the constructor, so that GradScaler still unscales the gradients
    # before clipping reads them.
    optimizer.param_groups = [
        group | {"params": parameters, "fused": fused, "foreach": False}
        for group in optimizer.param_groups
        for fused in (True, False)
        if (parameters := [each for each in group["params"] if _fusing_pays(each) == fused])
    ]
    return optimizer


@torch.no_grad()
def clip_each_norm(limit: float, order: float, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Stock's clipping, which takes six launches for each parameter."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
        norms = torch.stack(torch._foreach_norm(gradients, order))
        for gradient, factor in zip(gradients, (limit / (norms + 1e-6)).clamp(max=1), strict=True):
            gradient.mul_(factor)


def _fusing_pays(parameter: torch.Tensor) -> bool:
    # The CPU's kernel makes a needless transposed copy of a channels-last gradient.
    return parameter.is_cuda or (parameter.is_cpu and parameter.is_contiguous())
