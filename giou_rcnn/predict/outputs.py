"""Run a predictor over image files: draw each, and write all detections as one COCO file."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from giou_rcnn.checkpoint.run_folder import RunFolder
from giou_rcnn.data.masks import encode_mask, mask_area
from giou_rcnn.errors import UserError
from giou_rcnn.files import as_text, atomic_write
from giou_rcnn.metrics.arrays import corners_to_boxes
from giou_rcnn.predict.predictor import Prediction, Predictor
from giou_rcnn.predict.sources import DETECTIONS, DRAWINGS, ImageFile
from giou_rcnn.threads import map_ahead

Record = dict[str, Any]


@dataclass
class Outcome:
    """`images` and `unreadable` are the lists of those names in detections.json."""

    detections: int = 0
    images: list[Record] = field(default_factory=list)
    unreadable: list[Record] = field(default_factory=list)


def predict_files(
    predictor: Predictor, files: Sequence[ImageFile], output: Path, *, batch_size: int, draw: bool
) -> Outcome:
    def describe(item: tuple[ImageFile, Prediction | UserError]) -> tuple[Record, list[Record]]:
        file, prediction = item
        image: Record = {"file_name": as_text(file.path)}
        if isinstance(prediction, UserError):
            return image | {"error": as_text(prediction)}, []
        image["height"], image["width"] = prediction.image.shape[:2]
        if draw:
            (output / file.drawing).parent.mkdir(parents=True, exist_ok=True)
            # Without subsampling, thin lines keep their colour.
            prediction.draw().save(output / file.drawing, quality=92, subsampling=0)
            image["drawing"] = as_text(file.drawing)
        return image, _annotations(prediction)

    predictions = predictor.many((file.path for file in files), batch_size)
    described = map_ahead(describe, zip(files, predictions, strict=True), batch_size)
    outcome = Outcome()
    with atomic_write(output / DETECTIONS) as stream:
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


def _annotations(prediction: Prediction) -> list[Record]:
    annotations = []
    for row, box in enumerate(corners_to_boxes(prediction.boxes).tolist()):
        annotation = {
            "category_id": int(prediction.classes[row]) + 1,
            "category_name": prediction.labels[row],
            "score": float(prediction.scores[row]),
            "bbox": box,
            "area": box[2] * box[3],
            "iscrowd": 0,
        }
        if prediction.masks is not None:
            mask = encode_mask(prediction.masks[row])
            annotation.update(area=mask_area(mask), segmentation=mask)
        annotations.append(annotation)
    return annotations


def _other_sections(predictor: Predictor, outcome: Outcome) -> Record:
    return {
        "images": outcome.images,
        "categories": [{"id": number, "name": name} for number, name in enumerate(predictor.class_names, 1)],
        "unreadable": outcome.unreadable,
        "info": {
            "checkpoint": as_text(predictor.checkpoint),
            "steps": predictor.steps,
            "min_score": predictor.min_score,
        },
    }


def check_output_folder(folder: Path) -> None:
    """Only these two names are written, so no input and no earlier result can be lost."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file; --output takes a folder")
    if RunFolder(folder).is_used():
        raise UserError(
            f"{folder} holds a training run. Choose another --output, such as {folder / 'predicted'}"
        )
    for path in (folder / DETECTIONS, folder / DRAWINGS):
        if os.path.lexists(path):
            raise UserError(f"{path} exists. Choose another --output, or delete the earlier prediction.")
