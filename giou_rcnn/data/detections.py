"""Saved detections: COCO results json, and folders of VOC comp4 files."""

import codecs
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path, PureWindowsPath
from typing import Any, NoReturn, TypedDict
from urllib.parse import unquote

import msgspec
import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.dataset import Dataset, Id
from giou_rcnn.errors import UserError
from giou_rcnn.files import atomic_write, write_json
from giou_rcnn.metrics.inputs import Detections, check_columns

_COMP4_NAME = re.compile(r"(?:comp\d.*?_)?det_[^_]+_(.+)")
_UNSAFE_IN_FILE_NAMES = re.compile(r'[%/\\:*?"<>|]')
_TOO_MANY_FOR_CHANCE = 20  # boxes that all look as if they were in another convention


class _Rle(TypedDict):
    size: tuple[int, int]
    counts: str | list[int]


class _Result(msgspec.Struct, gc=False, omit_defaults=True):
    image_id: int | float | str
    category_id: int | float | str
    score: float
    bbox: tuple[float, float, float, float] | None = None
    segmentation: _Rle | list[list[float]] | None = None


class _ResultsAsDataset(msgspec.Struct):
    annotations: list[_Result]
    images: list[dict[str, Any]] = []
    categories: list[dict[str, Any]] = []


def read_detections(path: str | Path, dataset: Dataset) -> Detections:
    """A COCO results json, or a folder of comp4 files, checked against the ground truth that it answers."""
    path = Path(path)
    try:
        detections = _read_comp4(path, dataset) if path.is_dir() else _read_json(path, dataset)
        check_columns(detections, dataset)
        _check_convention(detections, dataset)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return detections


def write_coco_results(path: Path, detections: Detections, dataset: Dataset) -> None:
    absent = [None] * len(detections)
    results = map(
        _Result,
        [dataset.image_ids[image] for image in detections.image_index.tolist()],
        [dataset.category_ids[category] for category in detections.class_index.tolist()],
        detections.scores.tolist(),
        absent if detections.boxes is None else detections.boxes.tolist(),
        absent if detections.masks is None else detections.masks,
    )
    write_json(path, list(results), indent=0)


def write_comp4(folder: Path, detections: Detections, dataset: Dataset) -> None:
    """One file per class, with lines of `image score xmin ymin xmax ymax` in VOC's 1-based pixels."""
    assert detections.boxes is not None
    origins, extents = np.hsplit(detections.boxes, 2)
    numbers = np.c_[detections.scores, origins + 1, origins + extents]
    for category, name in enumerate(dataset.class_names):
        rows = np.flatnonzero(detections.class_index == category)
        lines = [
            " ".join(map(str, [dataset.image_ids[image], *values])) + "\n"
            for image, values in zip(
                detections.image_index[rows].tolist(), numbers[rows].tolist(), strict=True
            )
        ]
        safe_name = _UNSAFE_IN_FILE_NAMES.sub(lambda found: f"%{ord(found[0]):02X}", name)
        with atomic_write(folder / f"comp4_det_test_{safe_name}.txt") as stream:
            stream.write("".join(lines).encode())


def _read_json(path: Path, dataset: Dataset) -> Detections:
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    try:
        parsed = msgspec.json.decode(content, type=list[_Result] | _ResultsAsDataset, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        _refuse_json(content, error)
    images, classes = _lookup(dataset.image_ids), _lookup(dataset.category_ids)
    if isinstance(parsed, _ResultsAsDataset):
        # Such a file numbers its images and classes itself, so their names decide.
        images = _renumber(parsed.images, "file_name", dataset.image_files, images)
        classes = _renumber(parsed.categories, "name", dataset.class_names, classes)
        parsed = parsed.annotations

    count = len(parsed)
    boxes, masks = list(map(attrgetter("bbox"), parsed)), list(map(attrgetter("segmentation"), parsed))
    has_boxes, has_masks = all(boxes), all(masks)
    if not has_masks and any(masks):
        masks, has_masks = [mask or [] for mask in masks], True  # some tools write an empty mask as nothing
    if not has_boxes and (any(boxes) or not has_masks):
        raise UserError(f"detection {boxes.index(None)} has no bbox")
    coordinates = chain.from_iterable(boxes)
    return Detections(
        image_index=_indices(map(attrgetter("image_id"), parsed), images, "image", dataset.image_ids),
        class_index=_indices(
            map(attrgetter("category_id"), parsed), classes, "category", dataset.category_ids
        ),
        scores=np.fromiter(map(attrgetter("score"), parsed), np.float64, count),
        boxes=np.fromiter(coordinates, np.float64, 4 * count).reshape(count, 4) if has_boxes else None,
        masks=masks if has_masks else None,
    )


def _refuse_json(content: bytes, error: Exception) -> NoReturn:
    if "missing required field `score`" in str(error):
        raise UserError(f"{error}. Is this the ground truth? That comes first, the detections second")
    if isinstance(error, msgspec.ValidationError):
        raise UserError(f"not COCO results: {error}")
    if found := re.search(rb"[\s:,\[]-?(NaN|Infinity)\b", content):
        raise UserError(f"holds {found[1].decode()} at byte {found.start(1)}; did the model diverge?")
    raise UserError(f"not COCO results json in UTF-8, nor a folder of comp4 files: {error}")


def _read_comp4(folder: Path, dataset: Dataset) -> Detections:
    images, classes = _lookup(dataset.image_ids), {name: i for i, name in enumerate(dataset.class_names)}
    files: dict[str, Path] = {}
    for file in sorted(folder.glob("[!.]*.[tT][xX][tT]")):
        named = _COMP4_NAME.fullmatch(file.stem)
        name = unquote(named[1] if named else file.stem)
        if name in files:
            raise UserError(f"both {files[name].name} and {file.name} hold detections of {name!r}")
        if name in classes:
            files[name] = file
        elif named and file.stat().st_size:
            raise UserError(f"{file.name} is for class {name!r}; the ground truth has {_some(list(classes))}")
    if not files:
        raise UserError("no comp4_det_test_CLASS.txt here for any class; the ground truth comes first")

    image_ids, class_index, numbers = [], [], []
    for name, file in files.items():
        for number, line in enumerate(file.read_text("utf-8-sig", "replace").splitlines(), 1):
            if not (fields := line.strip().rsplit(maxsplit=5)):  # from the right: an id may hold spaces
                continue
            try:
                score, xmin, ymin, xmax, ymax = map(float, fields[1:])
            except ValueError:
                raise UserError(
                    f"{file.name}, line {number}: expected `image score xmin ymin xmax ymax`, not {line[:80]!r}"
                ) from None
            image_ids.append(fields[0])
            class_index.append(classes[name])
            numbers += [score, xmin - 1, ymin - 1, xmax - (xmin - 1), ymax - (ymin - 1)]
    table = np.array(numbers, np.float64).reshape(-1, 5)
    image_index = _indices(image_ids, images, "image", dataset.image_ids)
    return Detections(image_index, np.array(class_index, np.int64), table[:, 0].copy(), table[:, 1:].copy())


def _lookup(ids: Sequence[Id]) -> dict[Any, int]:
    """Each id's index, also under its other spelling: tools write 42 for "000042", and "42" for 42."""
    exact = {value: index for index, value in enumerate(ids)}
    respelled = [
        (str(value) if isinstance(value, int) else int(value), index)
        for value, index in exact.items()
        if isinstance(value, int) or value.isdecimal()
    ]
    unambiguous = len(dict(respelled)) == len(respelled)
    return dict(respelled) | exact if unambiguous else exact


def _renumber(entries: list[dict[str, Any]], key: str, names: list[str], lookup: dict) -> dict[Any, int]:
    def plain(name: Any) -> str:
        return PureWindowsPath(str(name)).name if key == "file_name" else str(name)

    by_name = {plain(name): index for index, name in enumerate(names)}
    if not entries or len(by_name) < len(names) or any(key not in entry for entry in entries):
        return lookup
    known = [entry for entry in entries if plain(entry[key]) in by_name and isinstance(entry.get("id"), Id)]
    spellings = _lookup([entry["id"] for entry in known])
    return {value: by_name[plain(known[index][key])] for value, index in spellings.items()}


def _indices(
    values: Iterable[Any], lookup: dict[Any, int], noun: str, ids: Sequence[Id]
) -> NDArray[np.int64]:
    try:
        return np.fromiter(map(lookup.__getitem__, values), np.int64)
    except KeyError as error:
        raise UserError(
            f"a detection is for unknown {noun} {error}; the ground truth has {_some(ids)}"
        ) from None


def _some(values: Sequence[Any]) -> str:
    return ", ".join(map(repr, values[:5])) + (f", ... ({len(values)} in all)" if len(values) > 5 else "")


def _check_convention(detections: Detections, dataset: Dataset) -> None:
    """Boxes in another convention would score near 0 without a word."""
    boxes = detections.boxes
    if boxes is None or len(boxes) < _TOO_MANY_FOR_CHANCE or not dataset.image_sizes.all():
        return
    if 0 < boxes[:, 2:].max() <= 1 and boxes.max() < 1.5:
        raise UserError("all boxes lie within one pixel; they must be in pixels, not fractions of the image")
    if (boxes[:, 2] >= boxes[:, 0]).all() and (boxes[:, 3] >= boxes[:, 1]).all():
        sizes = dataset.image_sizes[detections.image_index, ::-1]
        if (boxes[:, :2] + boxes[:, 2:] > 1.1 * sizes).any(axis=1).mean() > 0.25:
            raise UserError("the boxes look like x1, y1, x2, y2; a bbox must be x, y, width, height")
