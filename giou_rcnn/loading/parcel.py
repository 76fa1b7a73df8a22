"""A batch with all its tensors in one block of memory, so that it is shared, pinned and copied in one go."""

import io
import pickle
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 64  # bytes


class Parcel(NamedTuple):
    outline: bytes  # the batch's pickle, with each tensor's place in `memory` instead of its values
    memory: Tensor


def _tensor_at(memory: Tensor, start: int, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return memory[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.tensors: list[tuple[int, Tensor]] = []
        self.size = 0

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        start = self.size
        self.tensors.append((start, value))
        self.size += value.nbytes + -value.nbytes % _ALIGNMENT
        return start, value.dtype, value.shape


class _Unpacker(pickle.Unpickler):
    def __init__(self, outline: bytes, memory: Tensor) -> None:
        super().__init__(io.BytesIO(outline))
        self._memory = memory

    def persistent_load(self, place: Any) -> Tensor:
        return _tensor_at(self._memory, *place)


def pack(batch: Any) -> Parcel:
    packer = _Packer(outline := io.BytesIO())
    packer.dump(batch)
    memory = torch.empty(packer.size, dtype=torch.uint8)
    for start, tensor in packer.tensors:
        _tensor_at(memory, start, tensor.dtype, tensor.shape).copy_(tensor)
    return Parcel(outline.getvalue(), memory)


def unpack(parcel: Parcel, device: torch.device) -> Any:
    """The batch, with its tensors on `device`. From pinned memory, the host does not wait for the copy."""
    return _Unpacker(parcel.outline, parcel.memory.to(device, non_blocking=True)).load()
