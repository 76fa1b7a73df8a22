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
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from giou_rcnn.metrics.jit import compiled
from giou_rcnn.speed.precision import at_least_fp32

_intrinsic: Any = intrinsic  # its annotations count the first argument, which callers do not pass
_Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)  # ignores a third argument, the context
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for  # of torch's stable C interface
_parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _Task, ctypes.c_void_p]


def tensor_loop(function: Callable[..., None]) -> Callable[..., None]:
    # numba's cache watches only the loop's own file, yet `widen` and `narrow` are compiled into it.
    function.__qualname__ += f"_{zlib.crc32(Path(__file__).read_bytes()):x}"
    return compiled(function, fused=True)


def in_parallel(loop: Callable[..., None], count: int, *arguments: Any) -> None:
    """Call `loop(*arguments, start, stop)` on parts of range(count). Tensors arrive as arrays.

    A loop checks no index, so its caller answers for the shapes.
    """
    task = partial(loop, *(_as_array(each) if isinstance(each, Tensor) else each for each in arguments))
    task(0, 0)  # compiles here, since ctypes would swallow an error or a Ctrl-C
    if _parallel_for(0, count, 1, _Task(task), None):
        raise RuntimeError("torch_parallel_for failed")


def _as_array(tensor: Tensor) -> Any:
    """NumPy has no bf16, so those are their bits, for `widen` and `narrow` to convert."""
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def precise_type(like: Tensor) -> type[np.floating]:
    """The type in which a loop computes on `like`."""
    return np.float64 if like.dtype == torch.float64 else np.float32


def per_channel(values: Tensor | None, like: Tensor, default: float, count: int) -> NDArray[np.floating]:
    """One type of argument, with or without `values`, so that a loop compiles once."""
    if values is None:
        return np.full(count, default, precise_type(like))
    return np.ascontiguousarray(at_least_fp32(values.detach()).expand(count).numpy(), precise_type(like))


def _from_bf16(bits: Any) -> Any:
    return np.uint32(np.uint32(bits) << 16).view(np.float32)


def _to_bf16(value: Any) -> Any:
    bits = np.float32(value).view(np.uint32)
    nearest_even = np.uint32(bits + np.uint32(0x7FFF) + np.uint32(np.uint32(bits >> 16) & 1))
    return np.uint16(nearest_even >> 16) if value == value else np.uint16(0x7FC0)


@_intrinsic
def widen(_: Any, element: Any) -> Any:
    """In a compiled loop, an array's element as a number."""
    if element != types.uint16:
        return element(element), lambda context, builder, signature, values: values[0]
    return types.float32(element), lambda context, builder, signature, values: context.compile_internal(
        builder, _from_bf16, signature, values
    )


@_intrinsic
def narrow(_: Any, number: Any, kind: Any) -> Any:
    """In a compiled loop, a number as an element for an array whose dtype is `kind`."""
    if kind.dtype != types.uint16:
        return number(number, kind), lambda context, builder, signature, values: values[0]
    return types.uint16(number, kind), lambda context, builder, signature, values: context.compile_internal(
        builder, _to_bf16, types.uint16(number), values[:1]
    )
