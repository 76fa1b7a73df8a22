"""Steps around a CPU convolution that would each take torch several passes over memory."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from giou_rcnn.speed.loops import in_parallel, narrow, per_channel, tensor_loop, widen
from giou_rcnn.speed.pixels import as_maps, as_rows


def scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    return weight if scale is None else weight * scale.view(-1, 1, 1, 1)


def scaled_as(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`scaled(weight, scale).to(dtype)`, without gradient."""
    if scale is None or {weight.dtype, dtype} != {torch.float32, torch.bfloat16}:
        return scaled(weight, scale).to(dtype)
    source = as_rows(weight).reshape(len(weight), -1).contiguous()
    target = torch.empty_like(source, dtype=dtype)
    in_parallel(_scale_rows, len(weight), source, per_channel(scale, source, 1, len(weight)), target)
    return as_maps(target, weight.shape)


@tensor_loop
def _scale_rows(source: Any, scale: NDArray[np.floating], target: Any, start: int, stop: int) -> None:
    for row in range(start, stop):
        for column in range(source.shape[1]):
            target[row, column] = narrow(widen(source[row, column]) * scale[row], target.dtype)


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
    zeros, floor = np.zeros(rows.shape[1], rows.dtype), np.float32(0 if relu else -np.inf)
    for row in range(start, stop):
        added = residual[row] if len(residual) else zeros
        for c in range(rows.shape[1]):
            value = widen(rows[row, c]) * scale[c] + shift[c] + widen(added[c])
            rows[row, c] = narrow(floor if value < floor else value, rows.dtype)
