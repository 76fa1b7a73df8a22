"""Saved runs of a detector whose quality is known, so that a study's findings can be checked."""

import json

import numpy as np

from giou_rcnn.data.detections import write_coco_results
from giou_rcnn.metrics import Detections


def detect(truth, error, random):
    """Each object's box, off by about `error` of its size, and a few false positives."""
    rows = np.r_[np.arange(len(truth.boxes)), random.integers(len(truth.boxes), size=len(truth.boxes) // 4)]
    right = np.arange(len(rows)) < len(truth.boxes)
    boxes = truth.boxes[rows]
    noise = random.normal(size=boxes.shape) * np.where(right, error, 0.5)[:, None]
    boxes = np.c_[boxes[:, :2] + boxes[:, 2:] * noise[:, :2], boxes[:, 2:] * np.exp(noise[:, 2:])]
    scores = random.uniform(0, 0.6, len(rows)) + 0.4 * right
    return Detections(truth.image_index[rows], truth.class_index[rows], scores, boxes)


def save_run(run, datasets, error):
    random = np.random.default_rng([run.seed, *run.arm.name.encode()])
    for role, dataset in datasets.items():
        folder = run.folder.path if role == "val" else run.folder.path / role
        write_coco_results(folder / "detections.json", detect(dataset, error, random), dataset)
        (folder / "results.json").write_text("{}")
    rows = [
        {"iteration": step, "fast_rcnn/fg_iou": 0.9 - error - 8 / (20 + step) + random.normal(0, 0.005)}
        | {"fast_rcnn/fg_disjoint": error / 10, "time": 0.5}
        for step in range(19, 300, 20)
    ]
    run.folder.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
