"""Stock's SGD, with the whole update made in one pass over the parameters."""

import torch
from detectron2 import solver
from detectron2.config import CfgNode
from torch import nn


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    optimizer = solver.build_optimizer(cfg, model)
    # Set on the groups, not through the constructor, so that GradScaler still unscales the gradients
    # before stock's clipping reads them.
    optimizer.param_groups = [
        group | {"params": parameters, "fused": fused, "foreach": False}
        for group in optimizer.param_groups
        for fused in (True, False)
        if (parameters := [each for each in group["params"] if _fusing_pays(each) == fused])
    ]
    return optimizer


def _fusing_pays(parameter: torch.Tensor) -> bool:
    # The CPU's kernel makes a needless transposed copy of a channels-last gradient.
    return parameter.is_cuda or (parameter.is_cpu and parameter.is_contiguous())
