"""Seeded random cases with ties, crowds, empty images and areas on the boundaries."""

from dataclasses import replace

import numpy as np
import pytest
from metrics.references import SIDE, SUMMARY, load, random_case, run_pycocotools, voc_ap
from pycocotools import mask as rle

from giou_rcnn.metrics import SIZES, average_precision, evaluate, match


def assert_agrees(record, evaluation):
    precision = evaluation.eval["precision"][..., -1].mean(axis=1)  # thresholds, classes, sizes
    actual = np.stack([average_precision(record, size=size) for size in SIZES]).T / 100
    np.testing.assert_allclose(np.nan_to_num(actual, nan=-1), precision, atol=1e-12)


def assert_tables_agree(folder, truth, results, tables):
    dataset, detections = load(folder, truth, results)
    records, numbers = match(dataset, detections), evaluate(dataset, detections)
    for table in tables:
        evaluation = run_pycocotools(truth, results, table)
        assert_agrees(records[table], evaluation)
        summary = np.array([numbers[table][name] for name in SUMMARY]) / 100
        np.testing.assert_allclose(np.nan_to_num(summary, nan=-1), evaluation.stats, atol=1e-12)


@pytest.mark.parametrize("seed", range(60))
def test_boxes_agree_with_pycocotools(tmp_path, seed):
    truth, results = random_case(seed)
    has_crowds = any(annotation["iscrowd"] for annotation in truth["annotations"])
    assert_tables_agree(tmp_path, truth, results, ["bbox", "bbox_giou", "bbox_giou_paper"][: 2 + has_crowds])


@pytest.mark.parametrize("seed", range(15))
def test_masks_agree_with_pycocotools(tmp_path, seed):
    def triangle(box):
        x, y, width, height = box
        return [[x, y, x + width, y, x, y + height]]

    truth, results = random_case(seed)
    for annotation in truth["annotations"]:
        annotation["segmentation"] = triangle(annotation["bbox"])
    for result in results:
        mask = rle.frPyObjects(triangle(result["bbox"]), SIDE, SIDE)[0]
        result["segmentation"] = {"size": mask["size"], "counts": mask["counts"].decode()}
    assert_tables_agree(tmp_path, truth, results, ["segm", "bbox"])


@pytest.mark.parametrize("seed", range(8))
def test_the_limit_cuts_as_in_pycocotools(tmp_path, seed):
    truth, results = random_case(seed)
    results = [{**result, "score": result["score"] * factor} for result in results for factor in (1, 0.5, 1)]
    record = match(*load(tmp_path, truth, results), limit=11)["bbox"]
    assert_agrees(record, run_pycocotools(truth, results, "bbox", limit=11))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("protocol", ["voc07", "voc"])
def test_voc_agrees_with_the_devkits_rules(tmp_path, seed, protocol):
    truth, results = random_case(seed)
    dataset, detections = load(tmp_path, truth, results)
    dataset = replace(dataset, difficult=dataset.crowd, crowd=np.zeros_like(dataset.crowd))
    records = match(dataset, detections, protocol)

    def of_class(entries, category, last):
        return [(e["image_id"], e["bbox"], e[last]) for e in entries if e["category_id"] == category]

    for table, giou in [("bbox", False), ("bbox_giou", True)]:
        for category, actual in zip(dataset.category_ids, average_precision(records[table]), strict=True):
            objects = of_class(truth["annotations"], category, "iscrowd")
            found = of_class(results, category, "score")
            expected = [voc_ap(objects, found, t / 100, giou, protocol == "voc07") for t in range(50, 100, 5)]
            np.testing.assert_allclose(actual / 100, expected, atol=1e-12)
