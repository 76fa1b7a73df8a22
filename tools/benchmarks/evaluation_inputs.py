"""Generated ground truth and detections with the proportions of COCO val2017."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle

from giou_rcnn.files import write_json

HEIGHT, WIDTH, CLASSES = 480, 640, 80
OBJECTS_PER_IMAGE, DETECTIONS_PER_IMAGE = 7.3, 100
_SHARES = 1 / np.arange(1, CLASSES + 1) / (1 / np.arange(1, CLASSES + 1)).sum()  # as "person" dominates COCO


def generate(folder: Path, image_count: int, models: int = 1, masks: bool = False) -> None:
    """Write gt.json and model0.json, model1.json and so on."""
    random = np.random.default_rng(0)
    counts = np.minimum(random.geometric(1 / OBJECTS_PER_IMAGE, image_count), 60)
    images = np.repeat(np.arange(image_count), counts)
    # Objects of one class come together, as sheep and books do.
    themes = random.choice(CLASSES, (image_count, 3), p=_SHARES)
    classes = themes[images, random.integers(3, size=len(images))]
    boxes = _random_boxes(random, len(images))
    annotations = _entries(images, classes, boxes)
    for number, annotation in enumerate(annotations, 1):
        area = annotation["bbox"][2] * annotation["bbox"][3]
        annotation.update(id=number, area=area, iscrowd=int(random.random() < 0.012))
        if masks:
            annotation["segmentation"] = _ellipse(annotation["bbox"])
    sizes = {"height": HEIGHT, "width": WIDTH}
    truth = {
        "info": {},
        "images": [{"id": i + 1, "file_name": f"{i}.jpg", **sizes} for i in range(image_count)],
        "categories": [{"id": i + 1, "name": f"class{i}"} for i in range(CLASSES)],
        "annotations": annotations,
    }
    write_json(folder / "gt.json", truth, indent=0)

    for model in range(models):
        results = _detect(random, counts, classes, boxes)
        for result in results if masks else []:
            mask = rle.frPyObjects(_ellipse(result.pop("bbox")), HEIGHT, WIDTH)[0]
            result["segmentation"] = {"size": mask["size"], "counts": mask["counts"].decode()}
        write_json(folder / f"model{model}.json", results, indent=0)


def _detect(random: np.random.Generator, counts: NDArray, classes: NDArray, boxes: NDArray) -> list[Any]:
    """Each object gets a close detection and two loose ones; the rest fall anywhere, with low scores."""
    images = np.repeat(np.arange(len(counts)), DETECTIONS_PER_IMAGE)
    attempt, own = np.divmod(np.arange(len(images)) % DETECTIONS_PER_IMAGE, counts[images])
    target = (counts.cumsum() - counts)[images] + own
    error = np.where(attempt == 0, 0.07, 0.25)[:, None] * random.normal(size=(len(images), 4))
    size = boxes[target, 2:]
    near = np.c_[boxes[target, :2] + error[:, :2] * size, size * np.exp(error[:, 2:])]
    aimed = attempt < 3
    found = np.where(aimed[:, None], near, _random_boxes(random, len(images)))
    keeps_class = random.random(len(images)) < np.where(aimed, 0.9, 0.3)
    labels = np.where(keeps_class, classes[target], random.choice(CLASSES, len(images), p=_SHARES))
    scores = random.beta(np.where(attempt == 0, 3, 1), np.where(attempt == 0, 2, 7))
    results = _entries(images, labels, found)
    for result, score in zip(results, scores.round(5).tolist(), strict=True):
        result["score"] = score
    return results


def _random_boxes(random: np.random.Generator, count: int) -> NDArray[np.float64]:
    size = np.exp(random.normal(3.9, 1, (count, 1)) + random.normal(0, 0.3, (count, 2))).clip(4, HEIGHT)
    return np.c_[random.random((count, 2)) * ([WIDTH, HEIGHT] - size), size]


def _entries(images: NDArray, classes: NDArray, boxes: NDArray) -> list[Any]:
    return [
        {"image_id": image + 1, "category_id": category + 1, "bbox": box}
        for image, category, box in zip(
            images.tolist(), classes.tolist(), boxes.round(2).tolist(), strict=True
        )
    ]


def _ellipse(box: list[float]) -> list[list[float]]:
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    outline = (np.c_[np.cos(angles), np.sin(angles)] + 1) / 2 * box[2:] + box[:2]
    return [outline.round(2).ravel().tolist()]
