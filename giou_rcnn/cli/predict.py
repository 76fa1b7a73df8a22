"""Detect objects in images and videos. Writes detections.json, and each of them drawn in drawn/.

An unreadable image is named and passed over, and the exit status is then 4.

examples:
  giou-rcnn predict runs/first photos/ extra.png --output predicted
  giou-rcnn predict runs/first panorama.tif --tile --format csv --output counted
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
        "--config-file", default="", metavar="FILE", help="for a checkpoint that Detectron2 trained"
    )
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
    parser.add_argument(
        "images", nargs="+", type=Path, metavar="IMAGES", help="images, videos, or folders to search"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="where the results go")
    parser.add_argument(
        "--min-score",
        type=float,
        metavar="S",
        help="keep scores above this (default: the run's best, or 0.5)",
    )
    parser.add_argument("--batch-size", type=int, default=4, metavar="N", help="images a pass (default: 4)")
    parser.add_argument(
        "--format", choices=[*WRITABLE, "csv"], help="also write them as labels, or as detections.csv"
    )
    parser.add_argument("--tile", action="store_true", help="run large images in tiles of the training size")
    parser.add_argument("--tile-size", type=int, metavar="N", help="use tiles of this side, in pixels")
    parser.add_argument("--tile-overlap", type=float, metavar="SHARE", help="of a tile's side (default: 0.2)")
    parser.add_argument("--frame-step", type=int, default=1, metavar="N", help="take every Nth frame or page")
    parser.add_argument("--no-draw", action="store_true", help="write no drawings")


def run(args: argparse.Namespace) -> None:
    register()
    from giou_rcnn.engine.devices import tune_own_process
    from giou_rcnn.predict.output_folder import Wanted, check_output_folder
    from giou_rcnn.predict.outputs import predict_files
    from giou_rcnn.predict.predictor import Predictor
    from giou_rcnn.predict.sources import DETECTIONS, DRAWINGS, TABLE, find_sources
    from giou_rcnn.predict.tiles import OVERLAP

    check_output_folder(args.output)
    sources = find_sources(args.images)
    predictor = Predictor(
        args.run,
        args.min_score,
        args.overrides,
        config_file=args.config_file,
        tile=(args.tile or args.tile_overlap is not None) if args.tile_size is None else args.tile_size,
        tile_overlap=OVERLAP if args.tile_overlap is None else args.tile_overlap,
    )
    tune_own_process(predictor.cfg)
    print(f"Model: {predictor}", flush=True)
    wanted = Wanted(drawings=not args.no_draw, table=args.format == "csv", frames=args.format in WRITABLE)
    outcome = predict_files(predictor, sources, args.output, args.batch_size, wanted, args.frame_step)
    print(f"{outcome.detections:,} detection(s) in {outcome.images:,} image(s): {args.output / DETECTIONS}")
    if outcome.images and wanted.drawings:
        print(f"Drawn images: {args.output / DRAWINGS}")
    if wanted.table:
        print(f"Table: {args.output / TABLE}")
    elif args.format and outcome.images:
        found = read_dataset(args.output / DETECTIONS, check_images=False)
        write_as(found, args.format, args.output / args.format, [], with_images=True)
    if large := outcome.too_large:
        name = large.get("source", large["file_name"])
        print(
            f"note: {name} is {large['width']}x{large['height']}, far "
            "larger than the training images. If its objects are small within it, add --tile.",
            file=sys.stderr,
        )
    if skipped := [f"{each['file_name']} ({each['reason']})" for each in outcome.skipped]:
        print(f"warning: passed over ({len(skipped):,}): {first_few(skipped)}", file=sys.stderr)
    if names := [image["file_name"] for image in outcome.unreadable]:
        raise UnreadableImages(
            f"{len(names):,} of {len(sources.files):,} file(s) could not be read: {first_few(names)}"
        )
