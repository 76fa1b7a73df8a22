"""Write labels in another format, with copies of their images. It first says what that format cannot hold.

giou-rcnn convert VOC2007/ImageSets/Main/trainval.txt --to yolo --output voc_as_yolo
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from giou_rcnn.conversion import WRITABLE, convert, losses_of
from giou_rcnn.data import class_choice, read_dataset
from giou_rcnn.data.class_choice import (
    listed_classes,
    parse_choice,
    refuse_unknown_classes,
    with_chosen_classes,
)
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.ids import class_key
from giou_rcnn.data.messages import tally_of
from giou_rcnn.data.reading import own_validation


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
    problems, own = list(dataset.problems), set(map(class_key, dataset.class_names))
    # One list gives every split the same class numbers, even a split that lacks some of its classes.
    if not (listed := listed_classes(args.classes)):
        refuse_unknown_classes(args.classes, [dataset])
    problems += tally_of(
        "classes in --classes that the labels lack", sorted(parse_choice(args.classes).keys() - own)
    )
    problems += [
        f"only the `train` split is converted; name others as {name}"
        for name in own_validation(str(args.path))
    ]
    dataset = with_chosen_classes(dataset, args.classes)
    write_as(
        dataset.with_classes(listed) if listed else dataset,
        args.to,
        args.output,
        problems,
        not args.labels_only,
    )


def write_as(
    dataset: Dataset, format_name: str, folder: Path, problems: Sequence[str], with_images: bool
) -> None:
    for line in *problems, *(f"in {format_name}, {loss}" for loss in losses_of(dataset, format_name)):
        print(f"warning: {line}", file=sys.stderr, flush=True)
    convert(dataset, format_name, folder, with_images=with_images)
    print(f"Wrote the labels of {len(dataset.image_ids):,} image(s) as {format_name}: {folder}")
