"""Time Rotated R-CNN's training step beside the upright one, and beside Detectron2's RRPN and RROIHeads."""

import argparse
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from detectron2.utils.file_io import PathManager

from benchmarks import our_sides, sides
from giou_rcnn.config.files import load_config
from giou_rcnn.data import read_dataset
from giou_rcnn.plugin.registration import register


class Peer:
    """In another environment, so it is reached through pipes."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def seconds(self, steps: int) -> float:
        assert self._process.stdout
        print(steps, file=self._process.stdin, flush=True)
        seconds = float(self._process.stdout.readline())
        time.sleep(0.25)  # for its idle threads to stop spinning
        return seconds


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmark.py rotated", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="rotated labels")
    parser.add_argument("--peer", required=True, metavar="PYTHON", help="one with a compiled Detectron2")
    parser.add_argument("--recipes", choices=("quick_schedules", "finetune"), default="quick_schedules")
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3, help="in each turn")
    args = parser.parse_args(argv)
    register()
    settings = ["DATASETS.TRAIN", [str(args.data.absolute())], "MODEL.DEVICE", "cpu", "SEED", 0]
    settings += ["MODEL.ROI_HEADS.NUM_CLASSES", len(read_dataset(args.data).class_names)]
    settings += ["GIOU.PRECISION", "fp32", "DATALOADER.NUM_WORKERS", 0, "SOLVER.IMS_PER_BATCH", 2]
    settings += ["DATALOADER.FILTER_EMPTY_ANNOTATIONS", True]
    rotated, upright = (
        load_config(f"GIoU/{args.recipes}/{model}_rcnn_R_50_FPN_giou.yaml", settings)
        for model in ("rotated", "faster")
    )
    rotated.MODEL.WEIGHTS = PathManager.get_local_path(rotated.MODEL.WEIGHTS)
    batches = our_sides.training_batches(rotated)
    plain = [
        [(s["image"], s["instances"].gt_rotated_boxes, s["instances"].gt_classes) for s in batches[step][0]]
        for step in range(args.turns * args.steps + 1)
    ]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        (folder / "config.yaml").write_text(rotated.dump())
        torch.save(plain, folder / "batches.pth")
        program = [args.peer, "-I", Path(__file__).with_name("rotated_peer.py")]
        command = [*program, folder / "config.yaml", folder / "batches.pth"]
        peer = Peer(
            stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
        )
        peer.seconds(1)
        ours = [stack.enter_context(our_sides.started_training(cfg)) for cfg in (rotated, upright)]
        own, straight, theirs = sides.take_turns([*ours, peer], args.turns, args.steps)
    print(f"Seconds a step: rotated {own:.3f}, upright {straight:.3f}, RRPN and RROIHeads {theirs:.3f}")
    print(
        f"Ours costs {own / straight:.2f}x the upright step, and is {theirs / own:.2f}x as fast as the peer"
    )
