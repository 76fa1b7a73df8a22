"""Choose the precision of the network's arithmetic. Box geometry stays in fp32 whatever is chosen."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from detectron2.config import CfgNode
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


def compute_dtype(cfg: CfgNode) -> torch.dtype:
    dtype = resolve_precision(cfg.GIOU.PRECISION, torch.device(cfg.MODEL.DEVICE), cfg.SOLVER.AMP.ENABLED)
    if cfg.GIOU.ACCELERATE:
        return dtype
    # Stock's RoIAlign casts boxes to the features' type, and bf16 rounds a coordinate of 1029 to 1032.
    if cfg.GIOU.PRECISION == "bf16":
        raise UserError("GIOU.PRECISION bf16 needs GIOU.ACCELERATE True, which keeps box geometry in fp32")
    asked_for_fp16 = cfg.GIOU.PRECISION == "fp16" or cfg.SOLVER.AMP.ENABLED
    return dtype if dtype == torch.float16 and asked_for_fp16 else torch.float32


def inference_dtype(cfg: CfgNode) -> torch.dtype:
    """Auto is fp32 here: in bf16 other boxes survive NMS, and AP moves as much as between two losses."""
    return torch.float32 if cfg.GIOU.PRECISION == "auto" else compute_dtype(cfg)


def in_precision(cfg: CfgNode) -> AbstractContextManager[Any]:
    return autocast(cfg.MODEL.DEVICE, compute_dtype(cfg))


@contextmanager
def in_inference_precision(cfg: CfgNode) -> Iterator[None]:
    """Without TF32, to which cuDNN would round fp32 convolutions."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        with autocast(cfg.MODEL.DEVICE, inference_dtype(cfg)):
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
