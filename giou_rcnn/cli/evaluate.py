"""Score any detector's saved output, with detections matched by IoU and by GIoU.

giou-rcnn evaluate instances_val2017.json detections.json
giou-rcnn evaluate VOC2007/ImageSets/Main/test.txt comp4_folder --json scores.json
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from giou_rcnn.data import class_choice
from giou_rcnn.data.class_choice import refuse_unknown_classes, with_chosen_classes
from giou_rcnn.data.reading import with_split
from giou_rcnn.errors import UserError
from giou_rcnn.files import as_json
from giou_rcnn.outputs import check_output_file, output_file

if TYPE_CHECKING:
    from giou_rcnn.data.dataset import Dataset
    from giou_rcnn.metrics import MatchRecord

DETECTIONS_HELP = "COCO results json, or a folder of VOC comp4 or DOTA Task 1 files"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scoring_arguments(parser)
    parser.add_argument("detections", type=Path, metavar="DETECTIONS", help=DETECTIONS_HELP)


def run(args: argparse.Namespace) -> None:
    from giou_rcnn.metrics import format_results, summarize

    results = summarize(match_file(read_truth(args, "evaluate", [args.detections]), args.detections, args))
    print(format_results(results))
    if args.json:
        with output_file(args.json, "evaluate") as stream:
            stream.write(as_json(results))


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "truth", type=Path, metavar="GROUND_TRUTH", help="labels in any format that `check` reads"
    )
    parser.add_argument(
        "--protocol",
        choices=["coco", "voc07", "voc", "dota"],
        help="voc07 and dota sample 11 points, voc takes the area under the curve (default: the data's own)",
    )
    parser.add_argument(
        "--max-detections",
        type=int,
        metavar="N",
        help="per image and class (default: 100 under coco, more on crowded data; no limit under voc)",
    )
    parser.add_argument("--classes", default="", metavar="LIST", help=class_choice.HELP)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the numbers, unrounded")


def read_truth(args: argparse.Namespace, command: str, detection_paths: Sequence[Path]) -> "Dataset":
    from giou_rcnn.data import read_dataset

    if args.json:
        check_output_file(args.json, command, [args.truth, *detection_paths])
    try:
        dataset = read_dataset(with_split(str(args.truth), "val"), check_images=False)
    except UserError as error:
        try:
            read_dataset(detection_paths[0], check_images=False)
        except (UserError, OSError):
            raise error from None
        cause = str(error).partition(" Accepted: ")[0]
        raise UserError(f"{cause} Are the arguments swapped? The ground truth comes first.") from None
    refuse_unknown_classes(args.classes, [dataset])
    dataset = with_chosen_classes(dataset, args.classes)
    for problem in dataset.problems:
        print(f"warning: {problem}", file=sys.stderr)
    return dataset


def match_file(dataset: "Dataset", path: Path, args: argparse.Namespace) -> "dict[str, MatchRecord]":
    from giou_rcnn.data.detections import read_detections
    from giou_rcnn.metrics import match

    return match(dataset, read_detections(path, dataset), args.protocol, args.max_detections)
