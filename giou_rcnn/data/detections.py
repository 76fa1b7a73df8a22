"""Saved detections: COCO results json, and folders of VOC comp4 files."""

import codecs
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, NoReturn, TypedDict
from urllib.parse import unquote

import msgspec
import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.columns import Detections, Id, check_columns
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.ids import IdIndex
from giou_rcnn.data.messages import first_few
from giou_rcnn.errors import UserError
from giou_rcnn.files import atomic_write, write_json

_COMP4_NAME = re.compile(r"(?:comp\d.*?_)?det_[^_]+_(.+)")
_UNSAFE_IN_FILE_NAMES = re.compile(r'[%/\\:*?"<>|]')
_BETWEEN_RESULTS = re.compile(rb"\}\s*,\s*\{")
_BATCH_BYTES = 1 << 17
_TOO_MANY_FOR_CHANCE = 20  # boxes that all look as if they were in another convention


class _Rle(TypedDict):
    size: tuple[int, int]
    counts: str | list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]


class _Result(msgspec.Struct, gc=False, omit_defaults=True):
    image_id: int | float | str
    category_id: int | float | str
    score: float
    bbox: tuple[float, float, float, float] | None = None
    segmentation: _Rle | list[list[float]] | None = None
    category_name: str | int | None = None


class _ResultsAsDataset(msgspec.Struct):
    annotations: list[_Result]
    images: list[dict[str, Any]] = []
    categories: list[dict[str, Any]] = []


_decode = msgspec.json.Decoder(list[_Result] | _ResultsAsDataset, strict=False).decode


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
    # A model may know classes that the ground truth's file does not list. Their names tell the reader so.
    present = set(dataset.class_index.tolist())
    names = [
        name if dataset.labelled and category not in present else None
        for category, name in enumerate(dataset.class_names)
    ]
    results = map(
        _Result,
        [dataset.image_ids[image] for image in detections.image_index.tolist()],
        [dataset.category_ids[category] for category in detections.class_index.tolist()],
        detections.scores.tolist(),
        absent if detections.boxes is None else detections.boxes.tolist(),
        absent if detections.masks is None else detections.masks,
        [names[category] for category in detections.class_index.tolist()],
    )
    write_json(path, list(results), indent=0)


def write_comp4(folder: Path, detections: Detections, dataset: Dataset) -> None:
    """One file per class, with lines of `image score xmin ymin xmax ymax` in VOC's 1-based pixels."""
    assert detections.boxes is not None
    origins, extents = np.hsplit(detections.boxes, 2)
    numbers = np.c_[detections.scores, origins + 1, origins + extents]
    for category, name in enumerate(dataset.class_names):
        if dataset.labelled and category not in dataset.class_index:
            continue  # it has no AP, and the ground truth's files do not name it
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
    images, classes = IdIndex.of(dataset.image_ids), IdIndex.of(dataset.category_ids)
    image_index, class_index, scores, boxes = [], [], [], []
    masks: list[Any] = []
    for batch in _batches(path):
        if isinstance(batch, _ResultsAsDataset):
            # Such a file numbers its images and classes itself, so their names decide.
            images = _renumber(batch.images, "file_name", dataset.image_files, images)
            classes = _renumber(batch.categories, "name", dataset.class_names, classes)
            batch = batch.annotations
        if any(map(attrgetter("category_name"), batch)):
            batch = _without_foreign_classes(batch, classes, dataset)
        image_index.append(_indices([r.image_id for r in batch], images, "image", dataset.image_ids))
        class_index.append(
            _indices([r.category_id for r in batch], classes, "category", dataset.category_ids)
        )
        scores.append(np.array([result.score for result in batch], np.float64))
        boxes.append(np.fromiter(chain.from_iterable([result.bbox or () for result in batch]), np.float64))
        masks += [result.segmentation for result in batch]

    all_boxes = np.concatenate(boxes).reshape(-1, 4)
    has_masks, boxless = any(masks) or not masks, len(masks) - len(all_boxes)
    if boxless and (len(all_boxes) or not has_masks):
        raise UserError(f"{boxless} of {len(masks)} detections have no bbox")
    return Detections(
        image_index=np.concatenate(image_index),
        class_index=np.concatenate(class_index),
        scores=np.concatenate(scores),
        boxes=None if boxless else all_boxes,
        masks=masks if has_masks else None,
    )


def _batches(path: Path) -> Iterator[list[_Result] | _ResultsAsDataset]:
    """Decode a long list in pieces, whose objects stay in the CPU's cache and are freed as it goes."""
    try:
        with path.open("rb") as stream:
            pending = stream.read(_BATCH_BYTES).removeprefix(codecs.BOM_UTF8)
            while block := stream.read(_BATCH_BYTES):
                pending += block
                if not (cut := _BETWEEN_RESULTS.search(pending, len(pending) - len(block))):
                    break
                try:
                    batch = _decode(pending[: cut.start() + 1] + b"]")
                except msgspec.DecodeError:
                    break  # a faulty file, or the cut was not at the top level: the rest tells which
                yield batch
                pending = b"[" + pending[cut.end() - 1 :]
            yield _decode(pending + stream.read())
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        _refuse_json(path.read_bytes().removeprefix(codecs.BOM_UTF8), error)


def _without_foreign_classes(results: list[_Result], classes: IdIndex, dataset: Dataset) -> list[_Result]:
    """Leave out what is, by both id and name, of a class that the ground truth lacks: it has no AP."""
    names = set(dataset.class_names)
    return [
        result
        for result in results
        if classes[result.category_id] >= 0 or not result.category_name or result.category_name in names
    ]


def _refuse_json(content: bytes, error: Exception) -> NoReturn:
    try:
        _decode(content)  # whole, for a position that counts from the start of the file
    except (msgspec.DecodeError, UnicodeDecodeError) as error_in_whole:
        error = error_in_whole
    if "missing required field `score`" in str(error):
        raise UserError(f"{error}. Is this the ground truth? That comes first, the detections second")
    if isinstance(error, msgspec.ValidationError):
        raise UserError(f"not COCO results: {error}")
    if found := re.search(rb"[\s:,\[]-?(NaN|Infinity)\b", content):
        raise UserError(f"holds {found[1].decode()} at byte {found.start(1)}; did the model diverge?")
    if content.lstrip().startswith(b"[") and not content.rstrip().endswith(b"]"):
        raise UserError("the list of detections does not end; the file may be truncated")
    raise UserError(f"not COCO results json in UTF-8, nor a folder of comp4 files: {error}")


def _read_comp4(folder: Path, dataset: Dataset) -> Detections:
    images, classes = IdIndex.of(dataset.image_ids), {name: i for i, name in enumerate(dataset.class_names)}
    files: dict[str, Path] = {}
    for file in sorted(folder.glob("[!.]*.[tT][xX][tT]")):
        named = _COMP4_NAME.fullmatch(file.stem)
        name = unquote(named[1] if named else file.stem)
        if name in files:
            raise UserError(f"both {files[name].name} and {file.name} hold detections of {name!r}")
        if name in classes:
            files[name] = file
        elif named and file.stat().st_size:
            raise UserError(
                f"{file.name} is for class {name!r}; the ground truth has {first_few(list(classes))}"
            )
    if not files:
        raise UserError("no comp4_det_test_CLASS.txt here for any class; the ground truth comes first")
    labelled = [dataset.class_names[index] for index in np.unique(dataset.class_index)]
    if missing := [name for name in labelled if name not in files]:
        raise UserError(f"no file for {first_few(missing)}; a class without detections needs an empty file")

    image_ids, class_index, numbers = [], [], []
    for name, file in files.items():
        for number, line in enumerate(file.read_text("utf-8-sig", "replace").splitlines(), 1):
            if not (fields := line.strip().rsplit(maxsplit=5)):  # from the right: an id may hold spaces
                continue
            try:
                score, xmin, ymin, xmax, ymax = map(float, fields[1:])
            except ValueError:
                raise UserError(
                    f"{file.name}, line {number}: {line[:80]!r} is not `image score xmin ymin xmax ymax`"
                ) from None
            image_ids.append(fields[0])
            class_index.append(classes[name])
            numbers += [score, xmin - 1, ymin - 1, xmax - (xmin - 1), ymax - (ymin - 1)]
    table = np.array(numbers, np.float64).reshape(-1, 5)
    image_index = _indices(image_ids, images, "image", dataset.image_ids)
    return Detections(image_index, np.array(class_index, np.int64), table[:, 0].copy(), table[:, 1:].copy())


def _renumber(entries: list[dict[str, Any]], key: str, names: Sequence[str], lookup: IdIndex) -> IdIndex:
    def plain(name: Any) -> str:
        return PureWindowsPath(str(name)).name if key == "file_name" else str(name)

    by_name = {plain(name): index for index, name in enumerate(names)}
    if not entries or len(by_name) < len(names) or any(key not in entry for entry in entries):
        return lookup
    known = [entry for entry in entries if plain(entry[key]) in by_name and isinstance(entry.get("id"), Id)]
    return IdIndex((entry["id"], by_name[plain(entry[key])]) for entry in known)


def _indices(values: list[Any], lookup: IdIndex, noun: str, ids: Sequence[Id]) -> NDArray[np.int64]:
    positions = lookup.positions(values)
    for row in np.flatnonzero(positions < 0)[:1]:
        raise UserError(
            f"a detection is for unknown {noun} {values[row]!r}; the ground truth has {first_few(ids)}"
        )
    return positions


def _check_convention(detections: Detections, dataset: Dataset) -> None:
    """Boxes in another convention would score near 0 without a word."""
    boxes = detections.boxes
    if boxes is None or len(boxes) < _TOO_MANY_FOR_CHANCE or not dataset.image_sizes.all():
        return
    if boxes.max() < 1.5 and 0 < boxes[:, 2:].max() <= 1:
        raise UserError("all boxes lie within one pixel; they must be in pixels, not fractions of the image")
    if (boxes[:, 2] >= boxes[:, 0]).all() and (boxes[:, 3] >= boxes[:, 1]).all():
        sizes = dataset.image_sizes[detections.image_index, ::-1]
        if (boxes[:, :2] + boxes[:, 2:] > 1.1 * sizes).any(axis=1).mean() > 0.25:
            raise UserError("the boxes look like x1, y1, x2, y2; a bbox must be x, y, width, height")
