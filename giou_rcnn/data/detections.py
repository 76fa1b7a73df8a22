"""Saved detections: read them in any form, and write them as COCO results json."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, compress
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypedDict

import msgspec
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from giou_rcnn.data import limits
from giou_rcnn.data.class_files import read_class_files
from giou_rcnn.data.columns import Detections, check_columns
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.identity import could_be_same
from giou_rcnn.data.ids import IdIndex
from giou_rcnn.data.masks import encode_mask
from giou_rcnn.data.orientation import as_stored, stored_box, stored_rotated_box
from giou_rcnn.data.pairing import (
    FOREIGN,
    check_class_name,
    check_own_ids,
    classes_by_id,
    describe_image,
    known_positions,
    pair_classes,
    pair_images,
    refuse_unknown,
    turn_to_undo,
)
from giou_rcnn.data.rotation import extents_of
from giou_rcnn.errors import UserError
from giou_rcnn.files import write_json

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
    bbox: Annotated[tuple[float, ...], msgspec.Meta(min_length=4, max_length=5)] | None = None
    segmentation: _Rle | list[list[float]] | None = None
    category_name: str | int | None = None
    file_name: str | None = None
    rbox: tuple[float, float, float, float, float] | None = None


class _ResultsAsDataset(msgspec.Struct):
    annotations: list[_Result]
    images: list[dict[str, Any]] = []
    categories: list[dict[str, Any]] = []


_decode = msgspec.json.Decoder(list[_Result] | _ResultsAsDataset, strict=False).decode


def read_detections(path: str | Path, dataset: Dataset) -> Detections:
    """A COCO results json, or a folder of comp4 or Task 1 files, checked against the ground truth."""
    path = Path(path)
    if path.is_file() and re.fullmatch(r"(task1_|comp4_det).*\.txt|.*\.zip", path.name.lower()):
        raise UserError(f"{path}: name a folder that holds a txt file for each class, or a json file")
    try:
        detections = read_class_files(path, dataset) if path.is_dir() else _read_json(path, dataset)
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
        absent,
        absent if detections.rotated_boxes is None else detections.rotated_boxes.tolist(),
    )
    write_json(path, list(results), indent=0)


def _read_json(path: Path, dataset: Dataset) -> Detections:
    limits.check_size(path, limits.MAX_DETECTIONS_BYTES)
    images, classes = IdIndex.of(dataset.image_ids), classes_by_id(dataset)
    image_index, class_index, scores, boxes = [], [], [], []
    masks: list[Any] = []
    rotated: list[Any] = []
    left_out: Counter[str] = Counter()
    for batch in _batches(path):
        if isinstance(batch, _ResultsAsDataset):
            # Such a file numbers its images and classes itself.
            check_own_ids(batch.images)
            check_own_ids(batch.categories)
            classes = pair_classes(batch.categories, dataset)
            if batch.images:
                images = _follow_images(batch, dataset)
                left_out["images_never_given_to_the_detector"] = len(dataset.image_ids) - len(images)
            batch = batch.annotations
        own_classes = _classes_of(batch, classes, dataset)
        if foreign := int(np.count_nonzero(own_classes == FOREIGN)):
            left_out["detections_of_other_classes"] += foreign
            batch = list(compress(batch, own_classes != FOREIGN))
        class_index.append(own_classes[own_classes != FOREIGN])
        image_index.append(known_positions([r.image_id for r in batch], images, "image", dataset.image_ids))
        if any(map(attrgetter("file_name"), batch)):
            _check_file_names(batch, image_index[-1], dataset)
        scores.append(np.array([result.score for result in batch], np.float64))
        upright = [result.bbox or () for result in batch]
        if any(map(attrgetter("rbox"), batch)) or 5 in map(len, upright):
            rotated += [own for result in batch if len(own := result.rbox or result.bbox or ()) == 5]
        else:
            boxes.append(np.fromiter(chain.from_iterable(upright), np.float64))
        masks += [result.segmentation for result in batch]

    if rotated and len(rotated) < len(masks):
        raise UserError(f"{len(masks) - len(rotated)} of {len(masks)} detections have no rotated box")
    is_rotated = rotated or (not masks and dataset.rotated_boxes is not None)
    rotated_boxes = np.array(rotated, np.float64).reshape(-1, 5) if is_rotated else None
    all_boxes = np.concatenate(boxes).reshape(-1, 4) if rotated_boxes is None else extents_of(rotated_boxes)
    has_masks, boxless = any(masks) or not masks, len(masks) - len(all_boxes)
    if boxless and (len(all_boxes) or not has_masks):
        raise UserError(f"{boxless} of {len(masks)} detections have no bbox")
    return Detections(
        image_index=np.concatenate(image_index),
        class_index=np.concatenate(class_index),
        scores=np.concatenate(scores),
        boxes=None if boxless else all_boxes,
        masks=masks if has_masks else None,
        left_out=+left_out,
        rotated_boxes=rotated_boxes,
    )


def _follow_images(file: _ResultsAsDataset, dataset: Dataset) -> IdIndex:
    """Its own ids for the data set's images. Detections in an image's upright frame go into its labels'."""
    paired = pair_images(file.images, dataset)
    images = IdIndex((entry["id"], image) for image, entry in paired.items())
    turns = {image: turn_to_undo(entry, dataset, image) for image, entry in paired.items()}
    for result in file.annotations:
        if (image := images[result.image_id]) < 0:
            entry = next((each for each in file.images if each["id"] == result.image_id), result.image_id)
            refuse_unknown("image", entry, dataset.image_files)
        if turns[image] != 1 and len(rotated := result.rbox or result.bbox or ()) == 5:
            result.rbox = stored_rotated_box(rotated, turns[image], *dataset.image_sizes[image])
        elif turns[image] != 1:
            result.bbox = result.bbox and stored_box(result.bbox, turns[image], *dataset.image_sizes[image])
            if isinstance(result.segmentation, dict):
                result.segmentation = encode_mask(
                    as_stored(coco_mask.decode(result.segmentation), turns[image])
                )  # type: ignore[assignment]
    return images


def _classes_of(results: list[_Result], classes: IdIndex, dataset: Dataset) -> NDArray[np.int64]:
    ids = [result.category_id for result in results]
    if not any(map(attrgetter("category_name"), results)):
        return known_positions(ids, classes, "category", dataset.category_ids)
    stated = list(zip(ids, map(attrgetter("category_name"), results), strict=True))
    checked = {}
    for category_id, name in set(stated):
        index = classes[category_id]
        checked[category_id, name] = check_class_name(category_id, name, index, dataset) if name else index
        if checked[category_id, name] == -1:
            refuse_unknown("category", category_id, dataset.category_ids)
    return np.array([checked[each] for each in stated], np.int64)


def _check_file_names(results: list[_Result], images: NDArray[np.int64], dataset: Dataset) -> None:
    for name, image in {
        (result.file_name, image) for result, image in zip(results, images.tolist(), strict=True)
    }:
        if name and dataset.image_files[image] and not could_be_same(name, dataset.image_files[image]):
            raise UserError(
                f"a detection is for {name}, but its image_id stands for {describe_image(dataset, image)}"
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
    raise UserError(f"not COCO results json in UTF-8, nor a folder of comp4 or Task 1 files: {error}")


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
