"""Compiled loops over CPU tensors, on torch's own threads.

numba's thread pool would change torch's thread count, fix multiprocessing's start method, and kill a forked
child that uses it.
"""

import ctypes
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from giou_rcnn.jit import compiled
from giou_rcnn.speed.cpu import lanes
from giou_rcnn.speed.precision import at_least_fp32

_Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)  # ignores a third argument, the context
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for  # of torch's stable C interface
_parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _Task, ctypes.c_void_p]


def tensor_loop(function: Callable[..., None]) -> Callable[..., None]:
    # numba's cache watches only the loop's own file, yet `lanes` is compiled into it.
    function.__qualname__ += f"_{zlib.crc32(Path(lanes.__file__).read_bytes()):x}"
    return compiled(function)


def in_parallel(loop: Callable[..., None], count: int, *arguments: Any) -> None:
    """Call `loop(*arguments, start, stop)` on parts of range(count). Tensors arrive as arrays.

    A loop checks no index, so its caller answers for the shapes.
    """
    task = partial(loop, *(_as_array(each) if isinstance(each, Tensor) else each for each in arguments))
    task(0, 0)  # compiles here, since ctypes would swallow an error or a Ctrl-C
    if _parallel_for(0, count, 1, _Task(task), None):
        raise RuntimeError("torch_parallel_for failed")


def _as_array(tensor: Tensor) -> Any:
    """NumPy has no bf16, so those are their bits, for `lanes` to convert."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor.detach()).numpy()


def precise_type(like: Tensor) -> type[np.floating]:
    """The type in which a loop computes on `like`."""
    return np.float64 if like.dtype == torch.float64 else np.float32


def per_channel(values: Tensor | None, like: Tensor, default: float, count: int) -> NDArray[np.floating]:
    """A table of one row, with or without `values`, so that a loop compiles once."""
    if values is None:
        return np.full((1, count), default, precise_type(like))
    return np.ascontiguousarray(at_least_fp32(values.detach()).expand(1, count).numpy(), precise_type(like))
