"""The same few images with each arm's boxes, for the report to show side by side."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from giou_rcnn.data import Dataset
from giou_rcnn.data.detections import read_detections
from giou_rcnn.metrics.diagnosis import shown_boxes
from giou_rcnn.report.pictures import Picture, picture_of

_COUNT = 4
_LONGEST_SIDE = 720

Box = tuple[list[float], str]  # a rotated box and its caption


@dataclass
class Example:
    picture: Picture
    truth: list[Box] = field(default_factory=list)
    found: dict[str, list[Box]] = field(default_factory=dict)  # by arm


def choose_examples(dataset: Dataset, files: Mapping[str, Path]) -> list[Example]:
    """Evenly spaced through the labelled images, whatever the arms found there, so that none is favoured."""
    labelled, names = np.unique(dataset.image_index[~dataset.crowd]), dataset.class_names
    chosen = [int(part[len(part) // 2]) for part in np.array_split(labelled, min(_COUNT, len(labelled)))]
    examples = {image: Example(picture_of(dataset, image, _LONGEST_SIDE)) for image in chosen}
    for arm, path in files.items():
        detections = read_detections(path, dataset)
        for image, example in examples.items():
            objects = np.flatnonzero((dataset.image_index == image) & ~dataset.crowd)
            rows = np.flatnonzero(detections.image_index == image)
            # A score threshold would favour the arm whose scores run higher.
            best = rows[np.argsort(-detections.scores[rows], kind="stable")][: len(objects)]
            truth, found = shown_boxes(dataset, objects, detections, best)
            captions = [f"{names[detections.class_index[row]]} {detections.scores[row]:.2f}" for row in best]
            example.truth = list(
                zip(truth, (names[each] for each in dataset.class_index[objects]), strict=True)
            )
            example.found[arm] = list(zip(found, captions, strict=True))
    return list(examples.values())
