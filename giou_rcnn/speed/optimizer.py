"""Stock's SGD, with the whole update made in one pass over the parameters."""

import torch
from detectron2 import solver
from detectron2.config import CfgNode
from torch import nn


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    optimizer = solver.build_optimizer(cfg, model)
    # Set on the groups, not through the constructor, so that GradScaler still unscales the gradients
    # before stock's clipping reads them.
    for group in optimizer.param_groups:
        if all(parameter.device.type in ("cpu", "cuda") for parameter in group["params"]):
            group.update(fused=True, foreach=False)
    return optimizer
