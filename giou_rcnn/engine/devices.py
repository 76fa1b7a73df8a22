"""What a command does about the device that it runs on."""

import os

from detectron2.config import CfgNode

from giou_rcnn import speed
from giou_rcnn.errors import UserError

# The Docker image sets this, since a container that lacks its GPU looks like a machine that has none.
EXPECT_GPU = "GIOU_RCNN_EXPECT_GPU"


def tune_own_process(cfg: CfgNode) -> None:
    """Only large tensors on the host gain from the allocator's settings."""
    if cfg.GIOU.ACCELERATE and cfg.MODEL.DEVICE.startswith("cpu"):
        speed.tune_process()


def refuse_missing_gpu(num_gpus: int | None) -> None:
    """For a job that has found no GPU, and whose settings name no device."""
    if os.environ.get(EXPECT_GPU) == "1":
        cause = "This container was started without a GPU, or its driver is too old. Give Docker --gpus all"
    elif num_gpus is not None:
        cause = f"--num-gpus {num_gpus} asks for GPUs, but torch finds none. Check the driver with nvidia-smi"
    elif "LOCAL_WORLD_SIZE" in os.environ:
        cause = "torchrun has started this job, but torch finds no GPU. Check the driver with nvidia-smi"
    else:
        return
    raise UserError(f"{cause}, or add MODEL.DEVICE cpu to use the CPU.")
