"""Update each large weight in one pass over memory, as soon as the backward pass has its gradient.

In bf16 a layer computes with a working copy of its weight, cast and with its frozen norm folded in. The same
pass reads that copy's gradient and writes the next copy, so a step makes no cast and no fp32 gradient.
"""

from collections import Counter
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import FrozenBatchNorm2d
from torch import Tensor, nn

from giou_rcnn.speed.cpu.lanes import LANES, load, store
from giou_rcnn.speed.cpu.loops import in_parallel, per_channel, tensor_loop
from giou_rcnn.speed.folded_weights import large_layers, stand_in
from giou_rcnn.speed.patching import is_known_code
from giou_rcnn.speed.temporary import TemporaryAttributes


def suits(cfg: CfgNode, model: nn.Module) -> bool:
    """For a step of one pass, on one process, without loss scaling."""
    return (
        torch.device(cfg.MODEL.DEVICE).type == "cpu"
        # Without momentum torch keeps no buffers, and it cannot resume from just some.
        and cfg.SOLVER.MOMENTUM > 0
        and not cfg.SOLVER.CLIP_GRADIENTS.ENABLED
        and is_known_code(model)
    )


def working_weights(
    model: nn.Module, optimizer: torch.optim.Optimizer, dtype: torch.dtype
) -> TemporaryAttributes:
    """Let these stand in for each step, and step the SGD `optimizer` afterwards, for the other parameters.

    Nothing else may change these layers' weights or frozen norms from now on.
    """
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    stand_ins = {}
    for layer in large_layers(model):
        weight = layer.weight
        if uses[weight] != 1:
            continue
        frozen = type(getattr(layer, "norm", None)) is FrozenBatchNorm2d and layer.bias is None
        # Without a cast, the stand-in is the weight's own memory, which saves a copy.
        stand_ins[layer], scale = stand_in(layer, dtype, fold=frozen and dtype != weight.dtype)
        if weight in groups:
            update = partial(
                _update, weight, per_channel(scale, weight, 1, len(weight)), optimizer, groups[weight]
            )
            stand_ins[layer]["weight"].requires_grad_().register_post_accumulate_grad_hook(update)
    return stand_ins


def _update(
    weight: Tensor, scale: Any, optimizer: torch.optim.Optimizer, group: dict[str, Any], working: Tensor
) -> None:
    state = optimizer.state[weight]
    if "momentum_buffer" not in state:
        state["momentum_buffer"] = torch.zeros_like(weight)
    assert working.grad is not None
    tables = map(_in_memory_order, (weight, state["momentum_buffer"], working.grad, working))
    rates = float(group["lr"]), float(group["weight_decay"]), float(group["momentum"])
    in_parallel(_sgd, len(weight), *tables, scale, *rates, bool(group["nesterov"]))
    working.grad = None


def _in_memory_order(weight: Tensor) -> Tensor:
    """A row for each output channel. A weight's copy, gradient and momentum all have its layout."""
    width = weight.numel() // len(weight)
    return weight.detach().as_strided((len(weight), width), (width, 1))


@tensor_loop
def _sgd(
    weight: Any,
    velocity: Any,
    grad: Any,
    working: Any,
    scale: Any,
    rate: float,
    decay: float,
    momentum: float,
    nesterov: bool,
    start: int,
    stop: int,
) -> None:
    for row in range(start, stop):
        for c in range(0, weight.shape[1], LANES):
            value = load(weight, row, c)
            slope = load(grad, row, c) * scale[0, row] + decay * value
            moving = momentum * load(velocity, row, c) + slope
            value = value + -rate * (slope + momentum * moving if nesterov else moving)
            store(velocity, row, c, moving)
            store(weight, row, c, value)
            store(working, row, c, value * scale[0, row])
