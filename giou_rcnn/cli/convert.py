"""Write labels in another format, with copies of their images. It first says what that format cannot hold.

giou-rcnn convert VOC2007/ImageSets/Main/trainval.txt --to yolo --output voc_as_yolo
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from giou_rcnn.conversion import WRITABLE, convert, losses_of
from giou_rcnn.data import class_choice, read_dataset
from giou_rcnn.data.class_choice import refuse_unknown_classes, with_chosen_classes
from giou_rcnn.data.dataset import Dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="LABELS", help="in any format that `check` reads")
    parser.add_argument("--to", choices=WRITABLE, required=True)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--images", type=Path, metavar="DIR", help="the images' folder, if it is not found")
    parser.add_argument(
        "--labels-only", action="store_true", help="neither look for the images nor copy them"
    )
    parser.add_argument("--classes", default="", metavar="LIST", help=class_choice.HELP)


def run(args: argparse.Namespace) -> None:
    dataset = read_dataset(args.path, args.images, check_images=not args.labels_only)
    refuse_unknown_classes(args.classes, [dataset])
    write_as(
        with_chosen_classes(dataset, args.classes),
        args.to,
        args.output,
        dataset.problems,
        not args.labels_only,
    )


def write_as(
    dataset: Dataset, format_name: str, folder: Path, problems: Sequence[str], with_images: bool
) -> None:
    for line in *problems, *(f"in {format_name}, {loss}" for loss in losses_of(dataset, format_name)):
        print(f"warning: {line}", file=sys.stderr, flush=True)
    convert(dataset, format_name, folder, with_images=with_images)
    print(f"Wrote the labels of {len(dataset.image_ids):,} image(s) as {format_name}: {folder}")
