"""Train a model, resume a run, or score its weights.

examples:
  giou-rcnn train --train my_labels
  giou-rcnn train --config-file GIoU/finetune/faster_rcnn_R_50_FPN_giou.yaml \\
      --train train.json --val val.json OUTPUT_DIR runs/first
  giou-rcnn train --resume OUTPUT_DIR runs/first
  giou-rcnn train --eval-only --val test.json OUTPUT_DIR runs/first
"""

import argparse
import math
import re
from functools import partial
from pathlib import Path
from typing import Any

from giou_rcnn.data import class_choice
from giou_rcnn.data.reading import own_validation, with_split
from giou_rcnn.errors import UserError
from giou_rcnn.plugin.registration import register


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments that say what to train, and on what."""
    labels = "any format that `check` reads, or a name in Detectron2's catalog"
    parser.add_argument("--config-file", default="", metavar="FILE", help="a YAML file or a GIoU/ zoo name")
    parser.add_argument(
        "--train", action="append", metavar="PATH", help=f"labels to train on; may be repeated: {labels}"
    )
    parser.add_argument(
        "--val",
        action="append",
        metavar="PATH",
        help="labels to score on, or a share of --train to hold out, such as 0.2",
    )
    parser.add_argument("--classes", metavar="LIST", help=class_choice.HELP)
    parser.add_argument("--images", metavar="DIR", help="where the images are, if not in a usual place")
    parser.add_argument("--val-images", metavar="DIR", help="where --val's are, if not in --images")
    parser.add_argument(
        "--allow-leaks", action="store_true", help="score even on pictures that are trained on"
    )
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config overrides")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_arguments(parser)
    parser.add_argument("--epochs", type=float, metavar="N", help="passes over the training images")
    parser.add_argument("--resume", action="store_true", help="go on from OUTPUT_DIR's latest checkpoint")
    parser.add_argument(
        "--eval-only", action="store_true", help="score OUTPUT_DIR's weights, or MODEL.WEIGHTS"
    )
    parser.add_argument("--num-gpus", type=int, metavar="N", help="GPUs on each machine, a process for each")
    parser.add_argument("--num-machines", type=int, default=1, metavar="N")
    parser.add_argument("--machine-rank", type=int, default=0, metavar="N", help="this machine's, from 0")
    parser.add_argument("--dist-url", default="auto", metavar="URL", help="tcp://HOST:PORT of machine 0")


def share_of(args: argparse.Namespace) -> float | None:
    """What --val gives, if that is a number and not a path."""
    numbers = [
        word for word in args.val or () if re.fullmatch(r"-?\d*\.?\d+%?", word) and not Path(word).exists()
    ]
    if not numbers:
        return None
    share = float(numbers[0].removesuffix("%")) / (100 if "%" in numbers[0] else 1)
    if len(args.val) > 1 or not 0 < share < 1:
        raise UserError("--val takes labels, or else one share between 0 and 1, such as 0.2")
    return share


def overrides_of(args: argparse.Namespace) -> dict[str, Any]:
    from giou_rcnn.config.overrides import parse_overrides

    overrides: dict[str, Any] = {}
    if args.train:
        # The config's own test set has other classes.
        own = () if args.val else tuple(split for name in args.train for split in own_validation(name))
        overrides = {"DATASETS.TRAIN": tuple(args.train), "DATASETS.TEST": own}
    if args.val and not share_of(args):
        overrides["DATASETS.TEST"] = tuple(with_split(name, "val") for name in args.val)
    if args.classes is not None:
        overrides["GIOU.CLASSES"] = args.classes
    if args.allow_leaks:
        overrides["GIOU.ALLOW_LEAKS"] = True
    if args.images:
        overrides["GIOU.IMAGES"] = args.images
    if args.val_images or args.images:
        overrides["GIOU.VAL_IMAGES"] = args.val_images or args.images
    return overrides | parse_overrides(args.opts)


def run(args: argparse.Namespace) -> None:
    carry_out(args, owns_process=True)


def carry_out(args: argparse.Namespace, *, owns_process: bool) -> Path:
    """Returns the folder that has the results."""
    register()
    from giou_rcnn.engine.distributed import Cluster, launch
    from giou_rcnn.engine.job import run_job
    from giou_rcnn.engine.request import JobRequest

    request = JobRequest(
        args.config_file,
        overrides_of(args),
        args.resume,
        args.eval_only,
        args.epochs,
        share_of(args),
        owns_process,
    )
    if args.epochs is not None and (not 0 < args.epochs < math.inf or "SOLVER.MAX_ITER" in request.overrides):
        raise UserError("--epochs takes a number above 0, in place of SOLVER.MAX_ITER")
    if args.eval_only and request.val_share:
        raise UserError("--eval-only cannot split labels. Leave out --val to score on the run's own.")
    processes = 1 if args.num_gpus is None else args.num_gpus
    return launch(
        partial(run_job, request),
        request.device(args.num_gpus),
        Cluster(processes, args.num_machines, args.machine_rank, args.dist_url),
    )
