"""The optimiser and its schedule, and the optimiser's state as a checkpoint holds it."""

import logging
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from detectron2 import solver
from detectron2.config import CfgNode
from torch import nn
from torch.optim import Optimizer

from giou_rcnn import speed
from giou_rcnn.checkpoint.weights import PRETRAINED_LAYER
from giou_rcnn.speed.optimizer import clip_each_norm

logger = logging.getLogger(__name__)

State = dict[str, dict[str, Any]]  # by the parameter's name, so that grouping may change between releases


def build_optimizer(cfg: CfgNode, model: nn.Module) -> Optimizer:
    if cfg.GIOU.OPTIMIZER == "adamw":
        return _build_adamw(cfg, model)
    return (speed if cfg.GIOU.ACCELERATE else solver).build_optimizer(cfg, model)


def _build_adamw(cfg: CfgNode, model: nn.Module) -> Optimizer:
    """Biases and norms do not decay."""
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            factor = cfg.GIOU.BACKBONE_LR_FACTOR if PRETRAINED_LAYER.search(name) else 1
            groups[factor * cfg.SOLVER.BASE_LR, cfg.SOLVER.WEIGHT_DECAY * (parameter.dim() > 1)].append(
                parameter
            )
    # The highest rate first, since that is the one that is logged.
    ordered = sorted(groups, reverse=True)
    optimizer = torch.optim.AdamW(
        [{"params": groups[key], "lr": key[0], "weight_decay": key[1], "fused": True} for key in ordered],
        betas=(0.9, cfg.GIOU.ADAM_BETA2),
    )
    optimizer.register_step_pre_hook(partial(_prepare_gradients, cfg.SOLVER.CLIP_GRADIENTS))
    return optimizer


def _prepare_gradients(clipping: CfgNode, optimizer: Optimizer, *_: Any) -> None:
    parameters = [
        each for group in optimizer.param_groups for each in group["params"] if each.grad is not None
    ]
    for parameter in parameters:
        if parameter.grad.stride() != parameter.stride():  # the fused update walks their memory side by side
            parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)
    if clipping.ENABLED and clipping.CLIP_TYPE == "norm":
        clip_each_norm(clipping.CLIP_VALUE, clipping.NORM_TYPE, optimizer)
    elif clipping.ENABLED:
        nn.utils.clip_grad_value_(parameters, clipping.CLIP_VALUE)


def build_schedule(cfg: CfgNode, optimizer: Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
    reached = cfg.clone()
    reached.defrost()
    reached.SOLVER.STEPS = tuple(step for step in cfg.SOLVER.STEPS if step < cfg.SOLVER.MAX_ITER)
    if "Step" in cfg.SOLVER.LR_SCHEDULER_NAME and len(reached.SOLVER.STEPS) < len(cfg.SOLVER.STEPS):
        logger.warning("The run ends before the learning rate's drop at SOLVER.STEPS %s", cfg.SOLVER.STEPS)
    return solver.build_lr_scheduler(reached, optimizer)


def state_of(optimizer: Optimizer, model: nn.Module) -> State:
    return {name: dict(optimizer.state[p]) for name, p in model.named_parameters() if p in optimizer.state}


def restore_state(optimizer: Optimizer, model: nn.Module, state: State) -> None:
    """Of any optimiser. Rates and decay stay those of today's config."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    order = [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
    numbered = {number: state[name] for number, name in enumerate(order) if name in state}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": numbered})
    # A fused optimiser needs its state in the parameter's memory layout.
    for parameter, own in optimizer.state.items():
        for key, value in own.items():
            if torch.is_tensor(value) and value.dim() > 1 and value.shape == parameter.shape:
                own[key] = torch.empty_like(parameter).copy_(value)
