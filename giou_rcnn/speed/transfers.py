"""Move small amounts of data between the host and a GPU, without making either wait for the other."""

from collections.abc import Sequence

import torch
from torch import Tensor


def to_device(values: Tensor, device: torch.device) -> Tensor:
    if values.is_cpu and device.type == "cuda":
        values = values.pin_memory()
    return values.to(device, non_blocking=True)


def integers_on(device: torch.device, values: Sequence[int]) -> Tensor:
    """`torch.tensor(values)`. They travel as a kernel's arguments, since a CUDA graph can hold no copy."""
    result = torch.zeros(len(values), dtype=torch.int64, device=device)
    torch._foreach_add_(result.unbind(), list(values))
    return result


class LateRead:
    """Starts a copy to the host now. By the time that it is read, it has usually arrived."""

    def __init__(self, values: Tensor) -> None:
        self._copy = values.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def read(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy
