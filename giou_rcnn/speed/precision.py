"""Choose the precision of the network's arithmetic. Box geometry stays in fp32 whatever is chosen."""

import torch
from torch import Tensor

from giou_rcnn.errors import UserError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # oneDNN's own query also says yes where it only emulates bf16, which is slower than fp32.
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()
    )


def resolve_precision(name: str, device: torch.device | str, amp_enabled: bool = False) -> torch.dtype:
    """The dtype for GIOU.PRECISION. Under auto, SOLVER.AMP.ENABLED means fp16 on CUDA, as in stock."""
    device = torch.device(device)
    if name in PRECISIONS:
        return PRECISIONS[name]
    if name != "auto":
        raise UserError(f"GIOU.PRECISION is {name!r}; choose auto, {', '.join(PRECISIONS)}.")
    if amp_enabled and device.type == "cuda":
        return torch.float16
    if has_native_bf16(device):
        return torch.bfloat16
    # A V100 or a T4 has tensor cores for fp16 alone.
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return torch.float16 if has_tensor_cores else torch.float32


def autocast(device: torch.device | str, dtype: torch.dtype) -> torch.autocast:
    """A context in which the network computes in `dtype`. With fp32 it turns an enclosing autocast off."""
    reduced = dtype in (torch.bfloat16, torch.float16)
    return torch.autocast(torch.device(device).type, dtype if reduced else None, enabled=reduced)


def at_least_fp32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
