"""Score any detector's saved output, with detections matched by IoU and by GIoU.

giou-rcnn evaluate instances_val2017.json detections.json
giou-rcnn evaluate VOC2007/ImageSets/Main/test.txt comp4_folder --json scores.json
giou-rcnn evaluate val.json detections.json --report report.html
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from giou_rcnn.data import class_choice
from giou_rcnn.data.class_choice import refuse_unknown_classes, with_chosen_classes
from giou_rcnn.data.reading import with_split
from giou_rcnn.errors import UserError
from giou_rcnn.files import as_json
from giou_rcnn.outputs import check_output_file, output_file

if TYPE_CHECKING:
    from giou_rcnn.data.dataset import Dataset

DETECTIONS_HELP = "COCO results json, or a folder of VOC comp4 or DOTA Task 1 files"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scoring_arguments(parser)
    parser.add_argument("detections", type=Path, metavar="DETECTIONS", help=DETECTIONS_HELP)
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="also write a page that shows the mistakes"
    )
    parser.add_argument("--images", type=Path, metavar="DIR", help="for --report, if they are not found")


def run(args: argparse.Namespace) -> None:
    from giou_rcnn.data.detections import read_detections
    from giou_rcnn.metrics import format_results, match, summarize

    if args.report:
        check_output_file(args.report, "evaluate", [args.truth, args.detections])
        if args.json and args.json.resolve() == args.report.resolve():
            raise UserError("--json and --report name the same file")
    dataset = read_truth(args, "evaluate", [args.detections])
    detections = read_detections(args.detections, dataset)
    records = match(dataset, detections, args.protocol, args.max_detections)
    results: dict[str, Any] = summarize(records)
    print(format_results(results))
    if args.report:
        from giou_rcnn.metrics.diagnosis import diagnose

        results["diagnosis"] = diagnose(dataset, detections, records)
        _write_report(args, dataset, results)
    if args.json:
        with output_file(args.json, "evaluate") as stream:
            stream.write(as_json(results))


def _write_report(args: argparse.Namespace, dataset: "Dataset", results: dict[str, Any]) -> None:
    from giou_rcnn.data import read_dataset
    from giou_rcnn.report.detector import detector_report
    from giou_rcnn.report.page import with_data_folder

    try:
        images, notes = read_dataset(with_split(str(args.truth), "val"), args.images), []
    except UserError as error:
        print(f"warning: the report has no pictures: {error}", file=sys.stderr)
        images, notes = (
            None,
            ["There are no pictures, because the images were not found. Name them with --images."],
        )
    subject = f"{args.detections.name}, scored on {with_data_folder(str(args.truth))}"
    subject += f" · {len(dataset.image_ids):,} images"
    page = detector_report(subject, results, images, notes=notes)
    with output_file(args.report, "evaluate") as stream:
        stream.write(page)
    print(f"Report: {args.report}")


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
