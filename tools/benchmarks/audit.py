"""Instruments that compare an accelerated model with stock, for the tests and the benchmark."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from detectron2.utils.events import EventStorage
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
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
    scale = 1024  # as a GradScaler would, or small gradients vanish in fp16
    (scale * torch.stack(list(losses.values())).sum()).backward()
    gradients = {
        name: value.grad / scale for name, value in model.named_parameters() if value.grad is not None
    }
    return {name: loss.detach() for name, loss in losses.items()} | gradients


def relative_errors(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    return {
        name: float((actual[name] - value).norm() / value.norm().clamp(min=1e-12))
        for name, value in expected.items()
    }


INDEXING = frozenset({"index", "index_put", "index_put_", "_index_put_impl_"})
# These return a Python number, or a tensor whose shape depends on values.
_READING = frozenset({"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "nms"})
_NO_KERNEL = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"})
_LARGEST_UNPINNED_COPY = 2**16  # bytes that CUDA sends to the device without waiting


def makes_host_wait(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """For an operator that involves a GPU."""
    name = func.overloadpacket.__name__
    if name == "copy_":
        return _copy_waits(args[1], args[0].device, kwargs.get("non_blocking") or any(args[2:]))
    if name == "_to_copy":
        return _copy_waits(args[0], kwargs.get("device") or args[0].device, kwargs.get("non_blocking", False))
    if name in INDEXING:
        indices = [index for index in args[1] if index is not None]
        fills = len(args) > 2 and args[2].numel() == 1  # done as masked_fill
        return any(not index.is_cuda or (index.dtype == torch.bool and not fills) for index in indices)
    return name in _READING or (name == "repeat_interleave" and kwargs.get("output_size") is None)


def _copy_waits(source: Tensor, target: torch.device, non_blocking: bool) -> bool:
    if source.device.type == target.type:
        return False
    return not non_blocking or (
        source.is_cpu and source.nbytes > _LARGEST_UNPINNED_COPY and not source.is_pinned()
    )


class DeviceWork(TorchDispatchMode):
    """Counts by name the operators that are launched on a GPU, and those for which the host waits."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.syncs: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        result = func(*args, **kwargs)
        if any(isinstance(each, Tensor) and each.is_cuda for each in tree_leaves((args, kwargs, result))):
            self.syncs[name] += makes_host_wait(func, args, kwargs)
            self.launches[name] += not func.is_view and name not in _NO_KERNEL
        return result
