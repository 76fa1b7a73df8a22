"""Update each large weight in one pass over memory, as soon as the backward pass has its gradient.

In bf16 a layer computes with a working copy of its weight, cast and with its frozen norm folded in. The same
pass reads that copy's gradient and writes the next copy, so a step makes no cast and no fp32 gradient.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import FrozenBatchNorm2d
from torch import Tensor, nn

from giou_rcnn.speed.baking import hidden_layers
from giou_rcnn.speed.convolutions import scale_and_shift
from giou_rcnn.speed.elementwise import scaled_as
from giou_rcnn.speed.lanes import LANES, load, store
from giou_rcnn.speed.loops import in_parallel, per_channel, tensor_loop

# Other code may read a weight in its backward pass after that weight's gradient is finished.
KNOWN_PACKAGES: tuple[str, ...] = ("torch", "detectron2", "giou_rcnn")


def suits(cfg: CfgNode, model: nn.Module) -> bool:
    """For a step of one pass, on one process, without loss scaling."""
    return (
        torch.device(cfg.MODEL.DEVICE).type == "cpu"
        and not cfg.SOLVER.CLIP_GRADIENTS.ENABLED
        and all(type(module).__module__.partition(".")[0] in KNOWN_PACKAGES for module in model.modules())
    )


class EarlyUpdate:
    """From its making on, nothing else may change the model's large weights or its frozen norms."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, dtype: torch.dtype) -> None:
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
        self._layers = [
            _Layer(layer, dtype, optimizer, groups.get(layer.weight))
            for layer in hidden_layers(model)
            if uses[layer.weight] == 1
        ]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Around a forward and a backward pass. Step the optimiser afterwards, for the other parameters."""
        # An instance's own attribute hides a parameter from the layer, but not from `state_dict`.
        for each in self._layers:
            vars(each.module).update(each.working)
        try:
            yield
        finally:
            for each in self._layers:
                for name in each.working:
                    vars(each.module).pop(name, None)


class _Layer:
    def __init__(
        self, module: Any, dtype: torch.dtype, optimizer: torch.optim.Optimizer, group: dict[str, Any] | None
    ) -> None:
        self.module, self._weight, self._optimizer = module, module.weight, optimizer
        self._group = group or {}
        self.working: dict[str, Tensor | None] = {}
        weight, scale = module.weight.detach(), None
        if dtype != weight.dtype:
            if type(getattr(module, "norm", None)) is FrozenBatchNorm2d and module.bias is None:
                scale, shift = scale_and_shift(module.norm, None)
                self.working = {"bias": shift, "norm": None}
            weight = scaled_as(weight, scale, dtype)
        self.working["weight"] = weight
        self._scale = per_channel(scale, weight, 1, len(weight))
        if group:
            weight.requires_grad_().register_post_accumulate_grad_hook(self._update)

    def _update(self, working: Tensor) -> None:
        state, group, weight = self._optimizer.state[self._weight], self._group, self._weight
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        assert working.grad is not None
        tables = map(_in_memory_order, (weight, state["momentum_buffer"], working.grad, working))
        rates = float(group["lr"]), float(group["weight_decay"]), float(group["momentum"])
        in_parallel(_sgd, len(weight), *tables, self._scale, *rates, bool(group["nesterov"]))
        working.grad = None


def _in_memory_order(weight: Tensor) -> Tensor:
    """A row for each output channel. A gradient and a momentum have their weight's layout."""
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
