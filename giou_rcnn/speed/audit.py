"""Instruments that compare an accelerated model with stock, for the tests and the benchmark."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from detectron2.utils.events import EventStorage
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import batched_nms

from giou_rcnn.speed.precision import autocast


@contextmanager
def pinned_sampling() -> Iterator[None]:
    """Make stock's sampler and ours both take the first candidates, in place of random ones."""

    def descending(count: int, device: torch.device) -> Tensor:
        return torch.linspace(0.9, 0, count, device=device)

    with mock.patch("torch.randperm", torch.arange), mock.patch("torch.rand", descending):
        yield


def float64_nms() -> AbstractContextManager[Any]:
    """Stock hands NMS fp32 boxes with the model's own scores, which torchvision refuses in float64."""
    return mock.patch(
        "torchvision.ops.boxes.batched_nms",
        lambda boxes, scores, *rest: batched_nms(boxes, scores.float(), *rest),
    )


def losses_and_gradients(
    model: nn.Module, batch: list[dict[str, Any]], dtype: torch.dtype = torch.float32
) -> dict[str, Tensor]:
    """One training step with pinned sampling: each loss, and each gradient under its parameter's name."""
    model.train().zero_grad()
    with EventStorage(), pinned_sampling(), float64_nms(), autocast(next(model.parameters()).device, dtype):
        losses = model(batch)
    sum(losses.values()).backward()
    gradients = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
    return {name: loss.detach() for name, loss in losses.items()} | gradients


def relative_errors(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    return {
        name: float((actual[name] - value).norm() / value.norm().clamp(min=1e-12))
        for name, value in expected.items()
    }


class _OperatorReads(TorchDispatchMode):
    """Operators that return a Python number, or a tensor whose shape depends on values."""

    NAMES = frozenset({"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "nms"})

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        masked = (
            name.startswith("index")
            and isinstance(args[1], list | tuple)
            and any(isinstance(index, Tensor) and index.dtype == torch.bool for index in args[1])
        )
        if masked and name.startswith("index_put") and args[2].numel() == 1:
            masked = False  # done as masked_fill
        if (
            name in self.NAMES
            or masked
            or (name == "repeat_interleave" and kwargs.get("output_size") is None)
        ):
            self.counts[name] += 1
        return func(*args, **kwargs)


class _MethodReads(TorchFunctionMode):
    """Reads that bypass the dispatcher on a CPU."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Stock's polygon code calls numpy() on each row of boxes that are on the host already.
        if func is Tensor.tolist or (func is Tensor.numpy and args[0].dim() > 1):
            self.counts[func.__name__] += 1
        return func(*args, **(kwargs or {}))


@contextmanager
def count_syncs() -> Iterator[Counter[str]]:
    """Count, by name, the operations for which the host would wait for a GPU.

    Under a dispatch mode, convolutions take their path for a GPU.
    """
    counts: Counter[str] = Counter()
    with _MethodReads(counts), _OperatorReads(counts):
        yield counts
