"""Detect objects in images with a trained model. Writes detections.json, and each image drawn in drawn/.

An unreadable image is named and passed over, and the exit status is then 4.

examples:
  giou-rcnn predict runs/first photos/ extra.png --output predicted
  giou-rcnn predict runs/first/model_best.pth photos/ --output counted --no-draw \\
      --set TEST.DETECTIONS_PER_IMAGE 500
"""

import argparse
import sys
from pathlib import Path

from giou_rcnn.cli.convert import write_as
from giou_rcnn.conversion import WRITABLE
from giou_rcnn.data import read_dataset
from giou_rcnn.data.messages import first_few
from giou_rcnn.errors import UserError
from giou_rcnn.plugin.registration import register


class UnreadableImages(UserError):
    """It has its own exit status, since the other images' results are whole."""

    exit_status = 4


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments that say which trained model to use."""
    parser.add_argument("run", metavar="RUN", help="a checkpoint, or a run's folder for its latest one")
    parser.add_argument(
        "--set",
        dest="overrides",
        action="extend",
        nargs=2,
        default=[],
        metavar=("KEY", "VALUE"),
        help="a config override; may be repeated",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGES", help="files, or folders to search")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="where the results go")
    parser.add_argument(
        "--min-score", type=float, default=0.5, metavar="S", help="keep scores above this (default: 0.5)"
    )
    parser.add_argument("--batch-size", type=int, default=4, metavar="N", help="images a pass (default: 4)")
    parser.add_argument(
        "--format", choices=WRITABLE, help="also write them as labels, in a subfolder of that name"
    )
    parser.add_argument("--no-draw", action="store_true", help="write detections.json only")


def run(args: argparse.Namespace) -> None:
    register()
    from giou_rcnn.engine.devices import tune_own_process
    from giou_rcnn.predict.outputs import check_output_folder, predict_files
    from giou_rcnn.predict.predictor import Predictor
    from giou_rcnn.predict.sources import DETECTIONS, DRAWINGS, find_images

    check_output_folder(args.output)
    sources = find_images(args.images)
    predictor = Predictor(args.run, args.min_score, args.overrides)
    tune_own_process(predictor.cfg)
    print(f"Model: {predictor}", flush=True)
    outcome = predict_files(
        predictor, sources, args.output, batch_size=args.batch_size, draw=not args.no_draw
    )
    print(
        f"{outcome.detections:,} detection(s) in {len(outcome.images):,} image(s): {args.output / DETECTIONS}"
    )
    if outcome.images and not args.no_draw:
        print(f"Drawn images: {args.output / DRAWINGS}")
    if args.format and outcome.images:
        found = read_dataset(args.output / DETECTIONS, check_images=False)
        write_as(found, args.format, args.output / args.format, [], with_images=True)
    if skipped := [f"{each['file_name']} ({each['reason']})" for each in outcome.skipped]:
        print(f"warning: passed over ({len(skipped):,}): {first_few(skipped)}", file=sys.stderr)
    if names := [image["file_name"] for image in outcome.unreadable]:
        raise UnreadableImages(
            f"{len(names):,} of {len(sources.images):,} image(s) could not be read: {first_few(names)}"
        )
