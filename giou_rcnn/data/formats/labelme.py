"""LabelMe json: a file for each image."""

import base64
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.formats.shapes import Page, Shape, mentions, raw_labels_of, read_json, reading
from giou_rcnn.data.formats.writing import Files, sheets_of
from giou_rcnn.data.identity import parts_of
from giou_rcnn.data.images import read_image
from giou_rcnn.data.locate import subfolder, usual_folders
from giou_rcnn.data.masks import Patch, mask_box
from giou_rcnn.data.messages import NOT_OBJECTS
from giou_rcnn.data.raw_labels import RawLabels, WrongFormat
from giou_rcnn.files import as_json

LOSES = "crowds", "difficult", "holes", "mask boxes", "rotation", "empty classes"


def _is_labelme(file: Path) -> bool:
    return mentions(file, '"shapes"')


def find(folder: Path) -> list[Path]:
    places = (
        folder,
        subfolder(folder, "annotations"),
        subfolder(folder, "images"),
        subfolder(folder, "labels"),
    )
    return [
        place for place in places if any(map(_is_labelme, itertools.islice(place.glob("[!.]*.json"), 5)))
    ][:1] or (
        [places[2]] if any(map(_is_labelme, itertools.islice(places[2].glob("*/**/[!.]*.json"), 5))) else []
    )


def read(path: Path, images: Path | None) -> RawLabels:
    if path.is_file() and not _is_labelme(path):
        raise WrongFormat(f"{path}: not LabelMe json.")
    folder, pages = path if path.is_dir() else path.parent, []
    passed_over: dict[str, list[str]] = defaultdict(list)
    for file in sorted(path.rglob("[!.]*.[jJ][sS][oO][nN]")) if path.is_dir() else [path]:
        if not isinstance(content := read_json(file), dict) or "shapes" not in content:
            passed_over["json files passed over, as they are not LabelMe's"].append(file.name)
            continue
        with reading(str(file)):
            size = int(float(content.get("imageHeight") or 0)), int(float(content.get("imageWidth") or 0))
            stated, records = parts_of(content.get("imagePath") or "")[-1], list(content["shapes"])
        shapes = []
        for number, record in enumerate(records, start=1):
            with reading(where := f"{file}, shape {number}"):
                if shape := _shape(record, size, where):
                    shapes.append(shape)
                else:
                    passed_over[NOT_OBJECTS].append(where)
        # Its own name comes first, as `imagePath` is often left over from before a renaming.
        own = file.relative_to(folder).with_suffix(Path(stated).suffix or ".jpg")
        pages.append(Page(own.as_posix(), size, shapes, (own.parent / stated).as_posix()))
    folders = usual_folders(folder, [folder.name])
    return raw_labels_of(
        path, "LabelMe", pages, folders, passed_over=passed_over, covers_folder=path.is_dir()
    )


def _shape(record: dict[str, Any], size: tuple[int, int], where: str) -> Shape | None:
    name, points, group = (
        str(record["label"] or ""),
        np.array(record["points"], float),
        None if record.get("group_id") is None else str(record["group_id"]),
    )
    if name in ("__ignore__", "_background_"):  # LabelMe's own, for pixels of no object
        return None
    if not points.size:
        raise ValueError("it has no points")
    match record.get("shape_type") or "polygon":
        case "polygon":
            return Shape.of_polygon(name, points.tolist(), where, group=group)
        case "rectangle":
            return Shape(name, mask_box([points.ravel()]).tolist(), where, group=group)
        case "circle":
            return Shape.of_ellipse(name, points[0], [math.dist(*points)] * 2, 0, where, group=group)
        case "oriented_rectangle" | "rotation":
            return Shape.of_corners(name, points, where)
        case "mask":
            pixels = read_image(base64.b64decode(record["mask"]))[..., 0] > 0
            left, top = points.min(axis=0).astype(int).tolist()
            return Shape.of_patch(name, Patch(left, top, pixels), size, where, group=group)
        case "point" | "points" | "line" | "linestrip":
            return None
    raise ValueError(f"LabelMe has no shape_type {record['shape_type']!r}")


def write(dataset: Dataset, names: Sequence[str]) -> Files:
    for sheet in sheets_of(dataset, names):
        shapes = []
        for number, item in enumerate(sheet.items):
            x, y, width, height = item.box
            polygons = item.polygons(sheet.size) or ([] if item.rotated is None else [item.corners()])
            shapes += [
                {
                    "label": item.name,
                    "points": np.reshape(points, (-1, 2)).tolist(),
                    "group_id": number if len(polygons) > 1 else None,
                    "shape_type": "polygon" if polygons else "rectangle",
                    "flags": {},
                }
                for points in polygons or [[x, y, x + width, y + height]]
            ]
        image = {
            "imagePath": sheet.image.rpartition("/")[2],
            "imageData": None,
            "imageHeight": sheet.size[0],
            "imageWidth": sheet.size[1],
        }
        yield (
            f"images/{sheet.stem}.json",
            as_json({"version": "5.0.1", "flags": {}, "shapes": shapes} | image),
        )
