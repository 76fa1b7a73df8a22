"""Steps around a CPU convolution that would each take torch several passes over memory."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from giou_rcnn.speed.cpu.lanes import LANES, at_least, load, store
from giou_rcnn.speed.cpu.loops import in_parallel, per_channel, tensor_loop
from giou_rcnn.speed.layer import scaled
from giou_rcnn.speed.pixels import as_maps, as_rows


def scaled_as(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`scaled(weight, scale).to(dtype)`, in the same layout, without gradient."""
    converts = weight.is_cpu and {weight.dtype, dtype} == {torch.float32, torch.bfloat16}
    if scale is None or not converts or not weight.is_contiguous(memory_format=torch.channels_last):
        return scaled(weight, scale).to(dtype)
    source = as_rows(weight).view(len(weight), -1)
    target = torch.empty_like(source, dtype=dtype)
    in_parallel(_scale_rows, len(weight), source, per_channel(scale, source, 1, len(weight)), target)
    return as_maps(target, weight.shape)


@tensor_loop
def _scale_rows(source: Any, scale: NDArray[np.floating], target: Any, start: int, stop: int) -> None:
    for row in range(start, stop):
        for c in range(0, source.shape[1], LANES):
            store(target, row, c, load(source, row, c) * scale[0, row])


def finish(
    y: Tensor, scale: Tensor | None, shift: Tensor | None, residual: Tensor | None, relu: bool
) -> Tensor:
    """relu(y * scale + shift + residual), without gradient. Channels-last `y` is overwritten."""
    rows, channels = as_rows(y).contiguous(), y.shape[1]
    added = rows[:0] if residual is None else as_rows(residual.expand_as(y)).contiguous()
    scales, shifts = per_channel(scale, y, 1, channels), per_channel(shift, y, 0, channels)
    in_parallel(_finish, len(rows), rows, scales, shifts, added, relu)
    return as_maps(rows, y.shape)


@tensor_loop
def _finish(rows: Any, scale: Any, shift: Any, residual: Any, relu: bool, start: int, stop: int) -> None:
    floor = 0 if relu else -np.inf
    for row in range(start, stop):
        for c in range(0, rows.shape[1], LANES):
            value = load(rows, row, c) * load(scale, 0, c) + load(shift, 0, c)
            if len(residual):
                value = value + load(residual, row, c)
            store(rows, row, c, at_least(value, floor))
