"""Train a model, resume a run, or score its weights.

examples:
  giou-rcnn train --config-file GIoU/finetune/faster_rcnn_R_50_FPN_giou.yaml \\
      --train train.json --val val.json OUTPUT_DIR runs/first
  giou-rcnn train --resume OUTPUT_DIR runs/first
  giou-rcnn train --eval-only --val test.json OUTPUT_DIR runs/first
"""

import argparse
from functools import partial
from typing import Any

from giou_rcnn.plugin.registration import register


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments that say what to train, and on what."""
    labels = "a COCO json, a VOC split file, a folder of VOC XML, or a name in Detectron2's catalog"
    parser.add_argument("--config-file", default="", metavar="FILE", help="a YAML file or a GIoU/ zoo name")
    parser.add_argument(
        "--train", action="append", metavar="PATH", help=f"labels to train on; may be repeated: {labels}"
    )
    parser.add_argument("--val", action="append", metavar="PATH", help="labels to score on")
    parser.add_argument("--images", metavar="DIR", help="where the images are, if not in a usual place")
    parser.add_argument("--val-images", metavar="DIR", help="where --val's are, if not in --images")
    parser.add_argument(
        "--allow-leaks", action="store_true", help="score even on pictures that are trained on"
    )
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config overrides")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_arguments(parser)
    parser.add_argument("--resume", action="store_true", help="go on from OUTPUT_DIR's latest checkpoint")
    parser.add_argument(
        "--eval-only", action="store_true", help="score OUTPUT_DIR's weights, or MODEL.WEIGHTS"
    )
    parser.add_argument("--num-gpus", type=int, metavar="N", help="GPUs on each machine, a process for each")
    parser.add_argument("--num-machines", type=int, default=1, metavar="N")
    parser.add_argument("--machine-rank", type=int, default=0, metavar="N", help="this machine's, from 0")
    parser.add_argument("--dist-url", default="auto", metavar="URL", help="tcp://HOST:PORT of machine 0")


def overrides_of(args: argparse.Namespace) -> dict[str, Any]:
    from giou_rcnn.config.overrides import parse_overrides

    overrides: dict[str, Any] = {}
    if args.train:
        # The config's own test set has other classes.
        overrides = {"DATASETS.TRAIN": tuple(args.train), "DATASETS.TEST": ()}
    if args.val:
        overrides["DATASETS.TEST"] = tuple(args.val)
    if args.allow_leaks:
        overrides["GIOU.ALLOW_LEAKS"] = True
    if args.images:
        overrides["GIOU.IMAGES"] = args.images
    if args.val_images or args.images:
        overrides["GIOU.VAL_IMAGES"] = args.val_images or args.images
    return overrides | parse_overrides(args.opts)


def run(args: argparse.Namespace) -> None:
    register()
    from giou_rcnn.engine.distributed import Cluster, launch
    from giou_rcnn.engine.job import run_job
    from giou_rcnn.engine.request import JobRequest

    request = JobRequest(args.config_file, overrides_of(args), args.resume, args.eval_only)
    processes = 1 if args.num_gpus is None else args.num_gpus
    launch(
        partial(run_job, request),
        request.device(args.num_gpus),
        Cluster(processes, args.num_machines, args.machine_rank, args.dist_url),
    )
