"""Run a predictor over image files: draw each, and write all detections as one COCO file."""

import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from giou_rcnn.checkpoint.run_folder import RunFolder
from giou_rcnn.data.images import Header, probe_image
from giou_rcnn.data.masks import mask_area
from giou_rcnn.data.pixel_range import joined
from giou_rcnn.errors import UserError
from giou_rcnn.files import as_text, atomic_write
from giou_rcnn.metrics.arrays import corners_to_boxes
from giou_rcnn.outputs import UNFINISHED, Record, locked
from giou_rcnn.predict.predictor import Prediction, Predictor
from giou_rcnn.predict.sources import DETECTIONS, DRAWINGS, ImageFile, Sources
from giou_rcnn.threads import map_ahead

Entry = dict[str, Any]


@dataclass
class Outcome:
    """Its lists are those of the same names in detections.json."""

    detections: int = 0
    images: list[Entry] = field(default_factory=list)
    unreadable: list[Entry] = field(default_factory=list)
    skipped: list[Entry] = field(default_factory=list)


def predict_files(
    predictor: Predictor, sources: Sources, output: Path, *, batch_size: int, draw: bool
) -> Outcome:
    files = sources.images
    headers = dict(zip(files, map_ahead(_header_of, files, 8), strict=True))
    predictor.suit_range_to(joined(header.value_span for header in headers.values() if header))
    record = Record(output, "predict")

    def describe(item: tuple[ImageFile, Prediction | UserError]) -> tuple[Entry, list[Entry]]:
        file, prediction = item
        image: Entry = {"file_name": as_text(file.path)}
        if isinstance(prediction, UserError):
            return image | {"error": as_text(prediction)}, []
        image["height"], image["width"] = prediction.image.shape[:2]
        if (header := headers[file]) and header.orientation != 1:
            image["orientation"] = header.orientation
        if draw:
            # Without subsampling, thin lines keep their colour.
            prediction.draw().save(picture := io.BytesIO(), "JPEG", quality=92, subsampling=0)
            record.write(str(file.drawing), picture.getvalue())
            image["drawing"] = as_text(file.drawing)
        return image, _annotations(prediction)

    predictions = predictor.many((file.path for file in files), batch_size)
    described = map_ahead(describe, zip(files, predictions, strict=True), batch_size)
    outcome = Outcome(
        skipped=[{"file_name": as_text(path), "reason": "not an image"} for path in sources.others]
    )
    for file, header in headers.items():
        if header and header.pages > 1:
            outcome.skipped.append(
                {"file_name": as_text(file.path), "reason": f"pages 2 to {header.pages} are not read"}
            )
    with _claimed(record, files, draw), atomic_write(output / DETECTIONS) as stream:
        # Annotations go to the file as they come, since a large folder's masks would fill the memory.
        stream.write(b'{"annotations": [')
        for image, annotations in tqdm(described, total=len(files), unit="image", disable=None):
            if "error" in image:
                tqdm.write(f"warning: {image['error']}", file=sys.stderr)
                outcome.unreadable.append(image)
                continue
            outcome.images.append({"id": len(outcome.images) + 1} | image)
            for annotation in annotations:
                stream.write(b",\n" if outcome.detections else b"\n")
                outcome.detections += 1
                ids = {"id": outcome.detections, "image_id": len(outcome.images)}
                stream.write(msgspec.json.encode(ids | annotation))
        stream.write(b"\n]")
        for key, value in _other_sections(predictor, outcome).items():
            stream.write(b',\n"%s": %s' % (key.encode(), msgspec.json.encode(value)))
        stream.write(b"}\n")
    return outcome


def _annotations(prediction: Prediction) -> list[Entry]:
    annotations, patches = [], prediction.patches()
    for row, box in enumerate(corners_to_boxes(prediction.boxes).tolist()):
        annotation = {
            "category_id": int(prediction.classes[row]) + 1,
            "category_name": prediction.labels[row],
            "score": float(prediction.scores[row]),
            "bbox": box,
            "area": box[2] * box[3],
            "iscrowd": 0,
        }
        if prediction.rotated_boxes is not None:
            rotated = prediction.rotated_boxes[row].tolist()
            annotation.update(area=rotated[2] * rotated[3], rbox=rotated)
        if prediction.small_masks is not None:
            mask = next(patches).encoded(*prediction.image.shape[:2])
            annotation.update(area=mask_area(mask), segmentation=mask)
        annotations.append(annotation)
    return annotations


def _other_sections(predictor: Predictor, outcome: Outcome) -> Entry:
    return {
        "images": outcome.images,
        "categories": [{"id": number, "name": name} for number, name in enumerate(predictor.class_names, 1)],
        "unreadable": outcome.unreadable,
        "skipped": outcome.skipped,
        "info": {
            "checkpoint": as_text(predictor.checkpoint),
            "steps": predictor.steps,
            "min_score": predictor.min_score,
        },
    }


def check_output_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file; --output takes a folder")
    if RunFolder(folder).is_used():
        raise UserError(
            f"{folder} holds a training run. Choose another --output, such as {folder / 'predicted'}"
        )
    if os.path.lexists(folder / DETECTIONS):
        raise UserError(
            f"{folder / DETECTIONS} exists. Choose another --output, or delete the earlier prediction."
        )


def _header_of(file: ImageFile) -> Header | None:
    try:
        return probe_image(str(file.path), whole=False)
    except UserError:  # it is named when its turn comes
        return None


@contextmanager
def _claimed(record: Record, files: Sequence[ImageFile], draw: bool) -> Iterator[None]:
    folder = record.folder
    with locked(folder):
        check_output_folder(folder)
        entries, drawings = record.entries(), [str(file.drawing) for file in files if draw]
        was_interrupted = entries.get(DETECTIONS) == UNFINISHED
        left = [name for name in entries if was_interrupted and name.startswith(f"{DRAWINGS}/")]
        replaced = {(folder / name).resolve() for name in drawings + left}
        if inputs := replaced & {file.path.resolve() for file in files}:
            raise UserError(f"{inputs.pop()} is an input. Choose another --output.")
        record.refuse_foreign(drawings)
        record.claim([DETECTIONS, *[DRAWINGS] * draw])
        for path in {folder / name for name in left} - set(record.foreign(left)):
            path.unlink(missing_ok=True)
        yield
        record.finish(DETECTIONS)
