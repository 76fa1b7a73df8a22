"""Read a labelled data set as training does, and report its classes and problems.

The exit status is 0 if the data can be used, with or without problems, and 1 if it is refused.
"""

import argparse
from pathlib import Path

import numpy as np

from giou_rcnn.data import Dataset, class_choice, read_dataset
from giou_rcnn.data.class_choice import refuse_unknown_classes, with_chosen_classes
from giou_rcnn.data.images import read_dataset_image
from giou_rcnn.data.messages import tally
from giou_rcnn.drawing import draw_boxes
from giou_rcnn.errors import UserError
from giou_rcnn.outputs import output_file

_FEWEST_OBJECTS, _FEWEST_IMAGES = 10, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=Path, help="a file or folder of labels: COCO, YOLO, VOC, LabelMe and others"
    )
    parser.add_argument("--classes", default="", metavar="LIST", help=class_choice.HELP)
    parser.add_argument("--images", type=Path, metavar="DIR", help="the images' folder, if it is not found")
    parser.add_argument("--labels-only", action="store_true", help="do not look for the images")
    parser.add_argument("--draw", type=Path, metavar="DIR", help="save sample images with their labels here")
    parser.add_argument("--samples", type=int, default=12, metavar="N", help="images to draw (default: 12)")


def run(args: argparse.Namespace) -> None:
    if args.labels_only and (args.draw or args.images):
        raise UserError("--labels-only cannot go with --draw or --images.")
    if args.samples < 1:
        raise UserError("--samples must be 1 or more.")
    dataset = read_dataset(args.path, args.images, check_images=not args.labels_only)
    refuse_unknown_classes(args.classes, [dataset])
    dataset = with_chosen_classes(dataset, args.classes)
    print(*_overview(dataset), sep="\n")
    if not args.labels_only:
        print(f"  folder   {dataset.image_folder}")
    if dataset.pixel_range:
        print("  pixels   {:g} is black and {:g} is white".format(*dataset.pixel_range))
    if dataset.labelled:
        print("", *_class_table(dataset), *_rare_classes(dataset), sep="\n")
    print("\nProblems:" if dataset.problems else "\nNo problems found.")
    for problem in dataset.problems:
        print(f"  - {problem}")
    if args.draw:
        chosen = _samples(dataset, args.samples)
        for image in chosen:
            _draw(dataset, image, args.draw)
        print(f"\nDrew {len(chosen)} of the images in {args.draw}")


def _overview(dataset: Dataset) -> list[str]:
    images = len(dataset.image_ids)
    rows = {"format": dataset.format, "images": f"{images:,}"}
    if dataset.labelled:
        per_image = np.bincount(dataset.image_index, minlength=images)
        rows["images"] += f", of which {(per_image == 0).sum():,} have no objects"
        rows["objects"] = (
            f"{len(dataset.boxes):,}, at most {per_image.max():,} in an image; "
            f"{dataset.crowd.sum():,} crowd, {dataset.difficult.sum():,} difficult or ignored"
        )
        rows["masks"] = dataset.mask_format or "none"
        if dataset.rotated_boxes is not None:
            rows["boxes"] = "rotated"
    else:
        rows["objects"] = "no labels: fit for prediction, but not for training or scoring"
    return [str(dataset.source), *(f"  {name:<8} {value}" for name, value in rows.items())]


def _class_table(dataset: Dataset) -> list[str]:
    width = max(map(len, ["class", *dataset.class_names]))
    lines = [f"  {'class':<{width}} {'id':>6} {'objects':>9} {'images':>9}"]
    for index, (name, category) in enumerate(zip(dataset.class_names, dataset.category_ids, strict=True)):
        owners = dataset.image_index[dataset.class_index == index]
        lines.append(f"  {name:<{width}} {category:>6} {len(owners):>9,} {len(np.unique(owners)):>9,}")
    return lines


def _rare_classes(dataset: Dataset) -> list[str]:
    classes = range(len(dataset.class_names))
    owners = [dataset.image_index[dataset.trainable & (dataset.class_index == index)] for index in classes]
    rare = [len(own) < _FEWEST_OBJECTS or len(set(own)) < _FEWEST_IMAGES for own in owners]
    what = f"\nToo rare to learn or to score, with under {_FEWEST_OBJECTS} objects or {_FEWEST_IMAGES} images"
    return tally(what, rare, dataset.class_names.__getitem__)


def _samples(dataset: Dataset, count: int) -> list[int]:
    """An image of each class, rarest first, and then images from all through the set."""
    _, first_rows, totals = np.unique(dataset.class_index, return_index=True, return_counts=True)
    by_class = dataset.image_index[first_rows[np.argsort(totals, kind="stable")]].tolist()
    images = len(dataset.image_ids)
    spread = np.linspace(0, images - 1, min(count, images)).round().astype(int).tolist()
    return list(dict.fromkeys(by_class + spread))[:count]


def _draw(dataset: Dataset, image: int, folder: Path) -> None:
    rows = dataset.object_slice(image)
    boxes, classes = dataset.boxes[rows], dataset.class_index[rows]
    labels = [
        dataset.class_names[index] + (" (crowd)" if crowd else " (difficult)" if difficult else "")
        for index, crowd, difficult in zip(classes, dataset.crowd[rows], dataset.difficult[rows], strict=True)
    ]
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    masks = None if dataset.masks is None else dataset.masks[rows]
    picture = draw_boxes(
        read_dataset_image(dataset, image),
        corners if dataset.rotated_boxes is None else dataset.rotated_boxes[rows],
        labels,
        classes,
        masks,
        dataset.class_names,
    )
    with output_file(
        folder / f"{Path(dataset.image_files[image]).stem}.labels-{image}.jpg", "check"
    ) as stream:
        picture.save(stream, "JPEG", quality=92)
