"""Generate labelled shapes, fine-tune Faster R-CNN (ResNet-50) on them with GIoU, and draw its detections."""

import argparse
from pathlib import Path

from giou_rcnn.plugin.registration import register


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", type=Path, default=Path("output"), metavar="DIR", help="gets a new demo_N/"
    )
    parser.add_argument("--steps", type=int, default=200, metavar="N", help="training steps (default: 200)")


def run(args: argparse.Namespace) -> None:
    register()
    from giou_rcnn.demo import run_demo

    print(f"Detections on held-out images: {run_demo(args.output, args.steps)}")
