"""Instruments that compare an accelerated model with stock, for the tests and the benchmark."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from detectron2.utils.events import EventStorage
from torch import Tensor, nn

from giou_rcnn.speed.precision import autocast


@contextmanager
def pinned_sampling() -> Iterator[None]:
    """Make stock's sampler and ours both take the first candidates, in place of random ones."""

    def descending(count: int, device: torch.device) -> Tensor:
        return torch.linspace(0.9, 0, count, device=device)

    with mock.patch("torch.randperm", torch.arange), mock.patch("torch.rand", descending):
        yield


def losses_and_gradients(
    model: nn.Module, batch: list[dict[str, Any]], dtype: torch.dtype = torch.float32
) -> dict[str, Tensor]:
    """One training step with pinned sampling: each loss, and each gradient under its parameter's name."""
    model.train().zero_grad()
    with EventStorage(), pinned_sampling(), autocast(next(model.parameters()).device, dtype):
        losses = model(batch)
    sum(losses.values()).backward()
    gradients = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
    return {name: loss.detach() for name, loss in losses.items()} | gradients


def relative_errors(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    return {
        name: float((actual[name] - value).norm() / value.norm().clamp(min=1e-12))
        for name, value in expected.items()
    }
