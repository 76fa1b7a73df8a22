"""Label Studio's JSON export: a list of tasks, with coordinates in percent of the image."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from giou_rcnn.data.formats.shapes import Page, Shape, mentions, raw_labels_of, read_json, reading
from giou_rcnn.data.identity import is_image_name, parts_of
from giou_rcnn.data.locate import files_in, usual_folders
from giou_rcnn.data.messages import NOT_OBJECTS
from giou_rcnn.data.raw_labels import RawLabels, WrongFormat
from giou_rcnn.errors import UserError

_UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]*$)")  # it adds this to an uploaded file's name


def _is_label_studio(file: Path) -> bool:
    return mentions(file, '"was_cancelled"', '"original_width"', '"from_name"')


def find(folder: Path) -> list[Path]:
    return list(filter(_is_label_studio, files_in(folder, ".json")))


def read(path: Path, images: Path | None) -> RawLabels:
    if not _is_label_studio(path):
        raise WrongFormat(f"{path}: not Label Studio's JSON.")
    tasks, pages = read_json(path), []
    passed_over: dict[str, list[str]] = defaultdict(list)
    for number, task in enumerate(tasks if isinstance(tasks, list) else [tasks], start=1):
        with reading(f"{path}: task {number}"):
            if "data" not in task:
                raise UserError(
                    f"{path}: is Label Studio's JSON-MIN, which is not read. Export JSON instead."
                )
            file = _image_of(task["data"])
            done = [
                each
                for each in task.get("annotations", task.get("completions")) or []
                if not each.get("was_cancelled")
            ]
            if not done:
                passed_over["images left out, as nobody has finished labelling them"].append(file)
                continue
            if len(done) > 1:
                passed_over["images labelled several times, of which the latest is read"].append(file)
            latest = max(
                reversed(done),
                key=lambda each: (bool(each.get("ground_truth")), each.get("updated_at") or ""),
            )
            pages.append(
                _page(file, latest["result"], f"task {task.get('id', number)}", passed_over[NOT_OBJECTS])
            )
    return raw_labels_of(
        path, "Label Studio", pages, usual_folders(path.parent, [path.stem]), passed_over=passed_over
    )


def _image_of(data: Mapping[str, Any]) -> str:
    for value in data.get("image"), *data.values():
        # Local storage gives /data/local-files/?d=PATH, and a cloud's link has a signature after a "?".
        path = unquote(str(value).rpartition("?d=")[2].partition("?")[0])
        if is_image_name(parts_of(path)[-1]):
            return "/" + path.lstrip("/")
    if isinstance(data.get("image"), str):  # a link may have no extension
        return data["image"]
    raise ValueError("its `data` names no image")


def _page(file: str, results: list[dict[str, Any]], task: str, not_objects: list[str]) -> Page:
    regions: dict[Any, dict[str, Any]] = defaultdict(
        dict
    )  # a shape and its label may be two results of one id
    size = 0, 0
    for place, result in enumerate(results):
        regions[result.get("id", place)] |= result.get("value", {})
        if result.get("original_width"):
            size = int(result["original_height"]), int(result["original_width"])
    shapes = []
    for region, value in regions.items():
        where, scale = f"region {region} of {task}", np.array(size[::-1]) / 100
        name = next((str(each[0]) for key, each in value.items() if key.endswith("labels") and each), "")
        clockwise = float(value.get("rotation") or 0)
        if "rle" in value:
            raise UserError(
                f"{where} is painted with Label Studio's brush, which is not read. Export as COCO instead."
            )
        if not all(size) or not ({"points", "radiusX", "height"} & value.keys()):
            not_objects.append(where)
        elif "points" in value:
            shapes.append(Shape.of_polygon(name, (np.array(value["points"], float) * scale).tolist(), where))
        else:
            sides = ("radiusX", "radiusY") if "radiusX" in value else ("width", "height")
            origin, extent = (
                np.array([[value["x"], value["y"]], [value[side] for side in sides]], float) * scale
            )
            if "radiusX" in value:
                shapes.append(Shape.of_ellipse(name, origin, extent, clockwise, where))
                continue
            # It turns a box about its top left corner.
            shift = complex(*extent / 2) * (np.exp(1j * np.radians(clockwise)) - 1)
            shapes.append(
                Shape(
                    name,
                    [origin[0] + shift.real, origin[1] + shift.imag, *extent],
                    where,
                    None,
                    clockwise or None,
                )
            )
    return Page(file, size, shapes, _UPLOAD_PREFIX.sub("", file))
