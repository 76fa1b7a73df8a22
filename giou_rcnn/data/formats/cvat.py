"""CVAT's own XML, "CVAT for images 1.1": one file for all images."""

from operator import attrgetter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from giou_rcnn.data import limits
from giou_rcnn.data.formats.shapes import Page, Shape, mentions, raw_labels_of, reading
from giou_rcnn.data.locate import files_in, usual_folders
from giou_rcnn.data.masks import Patch
from giou_rcnn.data.messages import NOT_OBJECTS
from giou_rcnn.data.raw_labels import RawLabels, WrongFormat
from giou_rcnn.errors import UserError


def is_cvat(file: Path) -> bool:
    return mentions(file, "<annotations>", "<annotations ")


def find(folder: Path) -> list[Path]:
    return list(filter(is_cvat, files_in(folder, ".xml")[:5]))


def read(path: Path, images: Path | None) -> RawLabels:
    if not is_cvat(path):
        raise WrongFormat(f"{path}: not CVAT's XML.")
    try:
        root = ElementTree.fromstring(limits.read_within(path, limits.MAX_DETECTIONS_BYTES).lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path}: not valid XML: {error}") from None
    if root.find("track") is not None:
        raise UserError(f'{path}: is "CVAT for video", which is not read. Export "CVAT for images" instead.')
    pages, passed_over = [], []
    for image in root.iter("image"):
        with reading(f"{path}: image {image.get('id')}"):
            name, size = (
                image.attrib["name"],
                (int(float(image.attrib["height"])), int(float(image.attrib["width"]))),
            )
        shapes = []
        for number, element in enumerate(image, start=1):
            with reading(f"{path}: {(where := f'shape {number} of {name}')}"):
                if shape := _shape(element, size, where):
                    shapes.append(shape)
                else:
                    passed_over.append(f"{where} ({element.tag})")
        # A project's export has a folder for each subset.
        pages.append(Page(f"{subset}/{name}" if (subset := image.get("subset")) else name, size, shapes))
    pages.sort(key=attrgetter("file"))
    outlined = ("any", "rectangle", "polygon", "mask", "ellipse", "bbox")
    classes = [
        label.findtext("name", "")
        for label in root.iterfind("meta/*/labels/label")
        if label.findtext("type", "any") in outlined
    ]
    folders = usual_folders(path.parent, [path.stem])
    return raw_labels_of(
        path, "CVAT", pages, folders, listed_classes=classes, passed_over={NOT_OBJECTS: passed_over}
    )


def _shape(element: ElementTree.Element, size: tuple[int, int], where: str) -> Shape | None:
    def numbers(*keys: str) -> list[float]:
        return [float(element.attrib[key]) for key in keys]

    name, clockwise = element.get("label", ""), float(element.get("rotation", 0))
    group = None if element.get("group_id", "0") == "0" else element.get("group_id")
    match element.tag:
        case "box":
            left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
            return Shape(
                name, [left, top, right - left, bottom - top], where, None, clockwise or None, group=group
            )
        case "polygon":
            points = [list(map(float, point.split(","))) for point in element.attrib["points"].split(";")]
            return Shape.of_polygon(name, points, where, group=group)
        case "ellipse":
            return Shape.of_ellipse(
                name, numbers("cx", "cy"), numbers("rx", "ry"), clockwise, where, group=group
            )
        case "mask":
            left, top, width, height = map(int, numbers("left", "top", "width", "height"))
            runs = np.array(element.attrib["rle"].split(","), np.int64)  # row by row, from the background
            if runs.sum() != width * height or width * height > limits.MAX_PIXELS:
                raise ValueError("its runs do not fill its width and height")
            pixels = (np.arange(len(runs)) % 2 == 1).repeat(runs).reshape(height, width)
            return Shape.of_patch(name, Patch(left, top, pixels), size, where, group=group)
    return None
