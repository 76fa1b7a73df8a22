"""Time YOLOv3's target assignment and losses as a share of a whole training step."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from detectron2.structures import Boxes, Instances

from giou_rcnn import load_config, speed
from giou_rcnn.checkpoint.weights import make_model
from giou_rcnn.engine.history import MeanStorage
from giou_rcnn.loading.mapper import Sample
from giou_rcnn.modeling.yolo.anchors import Anchors
from giou_rcnn.speed.precision import compute_dtype, in_precision

SIDE = 608


def _sample(objects: int) -> Sample:
    sizes = 8 * 60 ** torch.rand(objects, 2)
    corners = torch.rand(objects, 2) * (SIDE - sizes)
    boxes, classes = Boxes(torch.cat([corners, corners + sizes], dim=1)), torch.randint(80, (objects,))
    image = torch.randint(256, (3, SIDE, SIDE), dtype=torch.uint8)
    return {"image": image, "instances": Instances((SIDE, SIDE), gt_boxes=boxes, gt_classes=classes)}


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _time(args: argparse.Namespace, loss: str) -> str:
    overrides = ["MODEL.WEIGHTS", "", "MODEL.DEVICE", args.device, "SOLVER.BASE_LR", 1e-5]
    cfg = load_config(f"GIoU/YOLOv3/yolov3_coco_608_{loss}.yaml", overrides)
    torch.manual_seed(0)
    model = make_model(cfg, None)
    optimizer = speed.build_optimizer(cfg, model)
    batch = [_sample(args.objects) for _ in range(args.batch)]
    truths = [sample["instances"].to(args.device) for sample in batch]
    outputs: list[torch.Tensor] = []
    model.get_submodule("head").register_forward_hook(lambda _, __, output: outputs.append(output.detach()))

    def step() -> None:
        optimizer.zero_grad()
        with in_precision(cfg):
            total = torch.stack(list(model(batch).values())).sum()
        total.backward()
        optimizer.step()

    def losses_alone() -> None:
        boxes, classes = [truth.gt_boxes.tensor for truth in truths], [truth.gt_classes for truth in truths]
        anchors = Anchors(model.get_buffer("anchor_shapes"), SIDE)
        losses = vars(model)["losses"](outputs.pop().requires_grad_(), anchors, boxes, classes)
        torch.stack(list(losses.values())).sum().backward()

    with MeanStorage():
        turns = [(_seconds(step), _seconds(losses_alone)) for _ in range(args.turns + 1)]
    whole, part = map(statistics.median, zip(*turns[1:], strict=True))
    return f"| {loss} | {compute_dtype(cfg)} | {whole:.3f} | {part:.4f} | {part / whole:.1%} |"


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmark.py yolo", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--objects", type=int, default=50, help="in each image")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args(argv)
    speed.tune_process()
    print("| Loss | Precision | Step, s | Assignment and losses, s | Share |\n|---|---|---|---|---|")
    for loss in ("mse", "iou", "giou"):
        print(_time(args, loss), flush=True)
