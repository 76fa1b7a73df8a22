"""The same few images with each arm's boxes, for the report to show side by side."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from giou_rcnn.data import Dataset
from giou_rcnn.data.detections import read_detections
from giou_rcnn.data.images import read_dataset_image

_COUNT = 4
_LONGEST_SIDE = 720


@dataclass(frozen=True)
class Box:
    label: str
    xywh: list[float]


@dataclass(frozen=True)
class Example:
    name: str
    jpeg_base64: str
    width: int
    height: int
    truth: list[Box]
    found: dict[str, list[Box]]  # by arm


def choose_examples(dataset: Dataset, files: Mapping[str, Path]) -> list[Example]:
    """Evenly spaced through the labelled images, whatever the arms found there, so that none is favoured."""
    labelled = np.unique(dataset.image_index[~dataset.crowd])
    chosen = [int(part[len(part) // 2]) for part in np.array_split(labelled, min(_COUNT, len(labelled)))]
    examples = {image: _example(dataset, image) for image in chosen}
    for arm, path in files.items():
        detections = read_detections(path, dataset)
        assert detections.boxes is not None
        for image, example in examples.items():
            rows = np.flatnonzero(detections.image_index == image)
            # A score threshold would favour the arm whose scores run higher.
            best = rows[np.argsort(-detections.scores[rows], kind="stable")][: len(example.truth)]
            example.found[arm] = [
                Box(
                    f"{dataset.class_names[detections.class_index[row]]} {detections.scores[row]:.2f}",
                    detections.boxes[row].round(1).tolist(),
                )
                for row in best
            ]
    return list(examples.values())


def _example(dataset: Dataset, index: int) -> Example:
    image = Image.fromarray(read_dataset_image(dataset, index))
    width, height = image.size
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    truth = [
        Box(dataset.class_names[dataset.class_index[row]], dataset.boxes[row].round(1).tolist())
        for row in np.flatnonzero((dataset.image_index == index) & ~dataset.crowd)
    ]
    name = Path(dataset.image_files[index]).name
    return Example(name, base64.b64encode(jpeg.getvalue()).decode(), width, height, truth, {})
