"""Slow, plain evaluators that share no code with the product, and random cases to run them on."""

import contextlib
import copy
import io
import json

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from giou_rcnn.data import read_dataset
from giou_rcnn.data.detections import read_detections

SUMMARY = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
SIDE = 256


def iou_and_penalty(a, b, crowd=False):
    """For two boxes as x, y, width, height."""
    xs, ys = (a[0], a[0] + a[2], b[0], b[0] + b[2]), (a[1], a[1] + a[3], b[1], b[1] + b[3])
    width = max(min(xs[1], xs[3]) - max(xs[0], xs[2]), 0)
    height = max(min(ys[1], ys[3]) - max(ys[0], ys[2]), 0)
    union = a[2] * a[3] if crowd else a[2] * a[3] + b[2] * b[3] - width * height
    hull = (max(xs) - min(xs)) * (max(ys) - min(ys))
    return width * height / union, (hull - union) / hull


def run_pycocotools(truth, results, table, limit=100):
    """pycocotools, with the GIoU penalty taken from its overlap matrix for the GIoU tables."""

    class Evaluation(COCOeval):
        def computeIoU(self, image, category):
            overlaps = super().computeIoU(image, category)
            if "giou" in table and len(overlaps):
                found = sorted(self._dts[image, category], key=lambda result: -result["score"])[:limit]
                for row, result in enumerate(found):
                    for column, target in enumerate(self._gts[image, category]):
                        if table == "bbox_giou_paper" or not target["iscrowd"]:
                            _, penalty = iou_and_penalty(result["bbox"], target["bbox"], target["iscrowd"])
                            overlaps[row, column] -= penalty
            return overlaps

    results = copy.deepcopy(results)
    for result in results if table == "segm" else []:
        del result["bbox"]  # as Detectron2 does, so that a mask's own area decides its size
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = copy.deepcopy(truth)
        coco.createIndex()
        evaluation = Evaluation(coco, coco.loadRes(results), "segm" if table == "segm" else "bbox")
        evaluation.params.maxDets = [1, 10, limit]
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation


def voc_ap(objects, results, threshold, giou, eleven_points):
    """One class by the devkit's rules. Objects are (image, box, difficult); results (image, box, score)."""
    taken, outcomes = set(), []
    for image, box, _ in sorted(results, key=lambda result: (-result[2], result[0])):
        best, closest = -np.inf, None
        for index, (other_image, other, _) in enumerate(objects):
            iou, penalty = iou_and_penalty(box, other)
            if other_image == image and iou - giou * penalty > best:
                best, closest = iou - giou * penalty, index
        if best < threshold:
            outcomes.append(False)
        elif not objects[closest][2]:
            outcomes.append(closest not in taken)
            taken.add(closest)
    positives = sum(not difficult for *_, difficult in objects)
    if not positives:
        return np.nan
    right = np.cumsum(outcomes)
    recall, precision = right / positives, right / np.arange(1, len(right) + 1)
    if eleven_points:
        return np.mean([precision[recall >= point].max(initial=0) for point in np.arange(0, 1.1, 0.1)])
    return np.sum(np.diff(recall, prepend=0) * np.maximum.accumulate(precision[::-1])[::-1])


def random_case(seed, tied=True):
    """COCO ground truth and results on a coarse grid, so overlaps tie and areas sit on the boundaries."""
    random = np.random.default_rng(seed)
    image_ids = random.permutation(50)[: random.integers(2, 7)].tolist()
    category_ids = [3, 7, 8]

    def anywhere():
        sides = random.choice([16, 32, 32, 40, 96, 96, 104], 2)
        return np.r_[random.integers(2, 5, 2) * 8, sides[[0, 0]] if random.random() < 0.5 else sides]

    def entry(image, category, box):
        return {"image_id": image, "category_id": int(category), "bbox": [float(value) for value in box]}

    annotations, results = [], []
    for position, image in enumerate(image_ids):
        for _ in range(random.integers(0 if position else 1, 9)):
            box = anywhere()
            annotation = entry(image, random.choice(category_ids[:2]), box)
            crowd = int(random.random() < 0.2)
            annotation.update(id=len(annotations) + 1, iscrowd=crowd, area=float(box[2] * box[3]))
            annotations.append(annotation)
            for _ in range(random.integers(4)):
                results.append(entry(image, annotation["category_id"], box + random.integers(-1, 2, 4) * 4))
        for _ in range(random.choice([0, 3, 30]) if position else 1):
            results.append(entry(image, random.choice(category_ids), anywhere()))
    for result in results:
        result["score"] = int(random.integers(6)) / 5 if tied else random.random()
    truth = {
        "info": {},
        "images": [{"id": i, "file_name": f"{i}.jpg", "height": SIDE, "width": SIDE} for i in image_ids],
        "categories": [{"id": i, "name": f"class{i}"} for i in category_ids],
        "annotations": annotations,
    }
    return truth, [results[i] for i in random.permutation(len(results))]


def save(folder, name, value):
    (folder / name).write_text(json.dumps(value))
    return folder / name


def load(folder, truth, results):
    dataset = read_dataset(save(folder, "gt.json", truth), check_images=False)
    return dataset, read_detections(save(folder, "results.json", results), dataset)
