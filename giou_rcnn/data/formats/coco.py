"""Read COCO json."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from giou_rcnn.data import limits
from giou_rcnn.data.columns import Id
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.formats.shapes import mentions
from giou_rcnn.data.formats.writing import Files
from giou_rcnn.data.ids import IdIndex, id_order
from giou_rcnn.data.locate import files_in, subfolder, usual_folders
from giou_rcnn.data.masks import NULL
from giou_rcnn.data.messages import first_few
from giou_rcnn.data.raw_labels import RawLabels, WrongFormat
from giou_rcnn.errors import UserError
from giou_rcnn.files import as_json, as_text

_Side = Annotated[float, msgspec.Meta(ge=0, le=limits.MAX_PIXELS)]
_NO_BOX = (None,) * 4


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    coco_url: str | None = None  # LVIS gives no other name
    height: _Side | None = None
    width: _Side | None = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    id: int | float | str | None = None
    bbox: tuple[float | None, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None  # 0.0 where it passed through a table
    ignore: bool | float | None = None
    score: Any = None
    attributes: Any = None  # CVAT keeps a box's rotation here
    rbox: tuple[float, float, float, float, float] | None = None  # as `predict` writes it
    segmentation: msgspec.Raw = msgspec.Raw(NULL)


class Category(msgspec.Struct):
    id: Id
    name: str | int
    supercategory: Any = None


class _Scoring(msgspec.Struct):
    """What `write` adds, so that labels from another format are scored as they were there."""

    protocol: Literal["coco", "voc07", "voc"]
    ignore_means_difficult: bool
    class_choice: str = ""  # in a run's own split, which must not have it applied twice


class _File(msgspec.Struct):
    images: list[Image] | None = None
    annotations: list[Annotation] | None = None
    categories: list[Category] | None = None
    giou_rcnn: _Scoring | None = None


def find(folder: Path) -> list[Path]:
    files = [*files_in(folder, ".json"), *files_in(subfolder(folder, "annotations"), ".json")]
    return [file for file in files[:50] if mentions(file, '"image_id"', '"file_name"', '"coco_url"')]


def read(path: Path, images_folder: Path | None) -> RawLabels:
    file = _decode(path)
    if file.images is None or file.categories is None:
        missing = "images" if file.images is None else "categories"
        raise WrongFormat(f'{path}: not COCO json, as it has no "{missing}" list.')
    annotations = file.annotations or []
    # By id, as in pycocotools, where the order of images settles tied scores.
    images = sorted(file.images, key=lambda image: id_order(image.id))
    categories = _classes(path, file.categories, {str(each) for each in {a.category_id for a in annotations}})
    # "instances_train2017" and "image_info_test-dev2017" name the folders train2017 and test2017.
    words = path.stem.replace("test-dev", "test").split("_")
    splits = ["_".join(words[start:]) for start in range(len(words))] + re.split(r"[_.-]", path.stem)
    raw = from_lists(path, images, annotations, categories, usual_folders(path.parent, splits))
    if scoring := file.giou_rcnn:
        rules: Any = {"protocol": scoring.protocol, "difficult_is_ignore": not scoring.ignore_means_difficult}
        return replace(raw, dataset=replace(raw.dataset, class_choice=scoring.class_choice, **rules))
    return raw


def from_lists(
    source: Path,
    images: list[Image],
    annotations: list[Annotation],
    categories: list[Category],
    image_folders: Sequence[Path],
) -> RawLabels:
    """Turn COCO's three lists into columns, keeping the order of each."""

    def column(field: str) -> list[Any]:
        return list(map(attrgetter(field), annotations))

    ids, owners = column("id"), column("image_id")

    def name_object(row: int) -> str:
        record = f"annotations[{row}]" if ids[row] is None else f"annotation {ids[row]!r}"
        return f"{record} of image {owners[row]!r}"

    image_ids = [image.id for image in images]
    category_ids = [category.id for category in categories]
    class_index = IdIndex.of(category_ids).positions(column("category_id"))
    for row in np.flatnonzero(class_index < 0)[:1]:
        raise UserError(
            f"{source}: {name_object(row)} has category_id {annotations[row].category_id!r}, "
            f"which is not among the categories ({first_few(category_ids, 20) or 'there are none'})."
        )
    boxes = [annotation.bbox or _NO_BOX for annotation in annotations]
    for row in np.flatnonzero(np.fromiter(map(len, boxes), np.int64) != 4)[:1]:
        raise UserError(
            f"{source}: {name_object(row)} has a bbox of {len(boxes[row])} numbers, "
            "not [x, y, width, height]. Give a rotation as CVAT does, in `attributes`."
        )
    turns = list(map(_rotation, column("attributes"))) if any(column("attributes")) else [0.0] * len(boxes)
    for row, rotated in enumerate(column("rbox")):
        if rotated:
            x, y, width, height, degrees = rotated
            boxes[row], turns[row] = (x - width / 2, y - height / 2, width, height), -degrees
    scored = annotations and all(annotation.score is not None for annotation in annotations)
    sizes = np.array([(image.height or 0, image.width or 0) for image in images]).reshape(-1, 2)
    dataset = Dataset(
        source=source,
        format="COCO",
        class_names=[str(category.name).strip() for category in categories],
        category_ids=category_ids,
        image_ids=image_ids,
        image_files=[image.file_name or image.coco_url or "" for image in images],
        image_sizes=sizes.round().astype(np.int64),
        image_index=IdIndex.of(image_ids).positions(owners),
        class_index=class_index,
        boxes=np.array(boxes, dtype=np.float64).reshape(-1, 4),
        areas=np.array(column("area"), dtype=np.float64),
        crowd=np.array(column("iscrowd"), dtype=bool),
        difficult=np.array(column("ignore"), dtype=bool),
        labelled=bool(annotations),
        difficult_is_ignore=True,
        problems=["every annotation has a score: these may be detections, not labels"] if scored else [],
    )
    rotations = np.array(turns) if any(turns) else None
    return RawLabels(
        dataset, name_object, image_folders, column("segmentation"), rotations=rotations, states_sizes=True
    )


def _rotation(attributes: Any) -> float:
    try:
        return float(attributes["rotation"])
    except (TypeError, KeyError, ValueError):  # absent, or an attribute of the user's own
        return 0.0


def _decode(path: Path) -> _File:
    text = limits.read_within(path, limits.MAX_JSON_BYTES)
    decode = msgspec.json.Decoder(_File, strict=False).decode
    try:
        try:
            return decode(text)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # Python's json writes NaN, which is not JSON; it reads a byte-order mark too.
            return decode(msgspec.json.encode(json.loads(text)))
    except msgspec.ValidationError as error:
        if "`$" not in str(error):
            raise WrongFormat(f"{path}: not COCO json; a list is usually detections.") from None
        raise UserError(f"{path}: {error}. That does not fit COCO's format for object detection.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON in UTF-8: {error}") from None


def _classes(path: Path, categories: list[Category], used_ids: set[str]) -> list[Category]:
    """The categories in order of id, less placeholders that no object uses."""
    by_id: dict[str, Category] = {}
    for category in categories:
        first = by_id.setdefault(str(category.id), category)
        if first.name != category.name:
            raise UserError(f"{path}: category id {first.id!r} is both {first.name!r} and {category.name!r}.")
    used_names = {category.name for key, category in by_id.items() if key in used_ids}

    def is_placeholder(category: Category) -> bool:
        if str(category.id) in used_ids:
            return False
        is_parent = category.supercategory in (None, "", "none") and any(
            other.supercategory == category.name for other in by_id.values() if other is not category
        )
        is_background = str(category.name).strip("_").lower() == "background"
        return is_parent or is_background or category.name in used_names

    classes = sorted((c for c in by_id.values() if not is_placeholder(c)), key=lambda c: id_order(c.id))
    for name, times in Counter(str(category.name).strip() for category in classes).items():
        if not name:
            raise UserError(f"{path}: a category has an empty name, and classes are matched by name.")
        if times > 1:
            ids = [category.id for category in classes if str(category.name).strip() == name]
            raise UserError(
                f"{path}: categories {first_few(ids)} are all named {name!r}. "
                "Classes are matched by name: rename them, or merge them under one id."
            )
    return classes


def write(dataset: Dataset, names: Sequence[str]) -> Files:
    yield "labels.json", as_coco(replace(dataset, class_choice=""), [f"images/{name}" for name in names])


def as_coco(dataset: Dataset, file_names: Sequence[str]) -> bytes:
    def numbered(ids: Sequence[Id]) -> Sequence[Id]:
        return ids if all(isinstance(each, int) for each in ids) else range(1, len(ids) + 1)

    image_ids, category_ids = numbered(dataset.image_ids), numbered(dataset.category_ids)
    annotations = []
    for row, box in enumerate(dataset.boxes.tolist()):
        annotation: dict[str, Any] = {
            "id": row + 1,
            "image_id": image_ids[dataset.image_index[row]],
            "category_id": category_ids[dataset.class_index[row]],
            "bbox": box,
            "area": float(dataset.areas[row]),
            "iscrowd": int(dataset.crowd[row]),
            "segmentation": (dataset.masks and dataset.masks[row]) or [],
        }
        if dataset.difficult[row]:
            annotation["ignore"] = 1
        if dataset.rotated_boxes is not None and not annotation["segmentation"]:
            x, y, width, height, degrees = dataset.rotated_boxes[row].tolist()
            annotation |= {
                "bbox": [x - width / 2, y - height / 2, width, height],
                "attributes": {"rotation": -degrees % 360},
            }
        annotations.append(annotation)
    images = zip(image_ids, file_names, dataset.image_sizes.tolist(), strict=True)
    content = {
        "info": {},
        "giou_rcnn": _Scoring(dataset.protocol, not dataset.difficult_is_ignore, dataset.class_choice),  # type: ignore[arg-type]
        "images": [
            {"id": own, "file_name": as_text(name), "height": h, "width": w} for own, name, (h, w) in images
        ],
        "categories": [
            {"id": own, "name": name} for own, name in zip(category_ids, dataset.class_names, strict=True)
        ],
        "annotations": annotations,
    }
    return as_json(content, indent=0)
