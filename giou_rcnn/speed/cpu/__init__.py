"""Kernels for a CPU. They load numba, so import them only where `can_loop_over` has said yes."""

import ctypes
import functools
import logging

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

logger = logging.getLogger(__name__)

_TYPES = torch.bfloat16, torch.float32, torch.float64
# Private to torch, so any release may drop them.
ONEDNN_OPERATORS = (
    "_convolution_pointwise",
    "_get_mkldnn_serialized_md",
    "_linear_pointwise",
    "_reorder_convolution_weight",
    "_reorder_linear_weight",
)


def can_loop_over(tensor: Tensor) -> bool:
    # What a compiled loop writes is hidden from anything that records torch's operators.
    is_recorded = torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_torch_dispatch_mode()
    return not is_recorded and tensor.is_cpu and tensor.dtype in _TYPES and torch_has_what_kernels_need()


@functools.cache
def torch_has_what_kernels_need() -> bool:
    needed = ONEDNN_OPERATORS if torch.backends.mkldnn.is_available() else ()
    missing = [f"mkldnn.{name}" for name in needed if not hasattr(torch.ops.mkldnn, name)]
    if not hasattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for"):
        missing.append("torch_parallel_for")
    if missing:
        logger.warning(
            "This torch lacks %s, so its plain operators serve, which are slower", ", ".join(missing)
        )
    return not missing
