"""Update the weights while the backward pass runs, so that all gradients never exist at once."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

# Each call of the optimiser walks every parameter, so it waits for this many finished values.
BUCKET_SIZE = 2**21
# Other code may read a weight in its backward pass after that weight's gradient is finished.
KNOWN_PACKAGES: tuple[str, ...] = ("torch", "detectron2", "giou_rcnn")


def suits(cfg: CfgNode, model: nn.Module) -> bool:
    """For a step of one pass, on one process, without loss scaling."""
    return (
        torch.device(cfg.MODEL.DEVICE).type == "cpu"  # on a GPU it would only add launches
        and not cfg.SOLVER.CLIP_GRADIENTS.ENABLED
        and all(type(module).__module__.partition(".")[0] in KNOWN_PACKAGES for module in model.modules())
    )


@contextmanager
def during_backward(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Apply and free gradients as they are finished. Step the optimiser afterwards, for the last few."""
    waiting = 0

    def update(parameter: Tensor) -> None:
        nonlocal waiting
        waiting += parameter.numel()
        if waiting >= BUCKET_SIZE:
            optimizer.step()
            optimizer.zero_grad()
            waiting = 0

    with ExitStack() as hooks:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(update))
        yield
