"""Every published or independently computed value for the real data sets."""

import json

import pytest

from giou_rcnn.data import read_dataset
from giou_rcnn.data.detections import read_detections
from giou_rcnn.metrics import average_precision, evaluate, match

TABLES = {"iou": "bbox", "giou": "bbox_giou", "giou_crowd_penalised": "bbox_giou_paper"}


def score(truth, detections, **options):
    dataset = read_dataset(truth, check_images=False)
    return evaluate(dataset, read_detections(detections, dataset), **options)


def assert_reproduces(table, expected):
    assert {name: table[name] / 100 for name in expected} == pytest.approx(expected, abs=1e-9, rel=0)


@pytest.mark.parametrize(
    ("folder", "truth", "detections"),
    [
        ("cocoapi_fake100", "instances_val2014_100.json", "instances_val2014_fakebbox100_results.json"),
        ("quickstart_frcnn", "gt.json", "results_bbox.json"),
        ("voc07_yolov2", "gt.json", "results_bbox.json"),
    ],
)
def test_coco_boxes(real_data, folder, truth, detections):
    folder = real_data / "coco_eval" / folder
    results = score(folder / truth, folder / detections)
    expected = json.loads((folder / "expected_bbox.json").read_text())
    for measure, table in TABLES.items():
        assert_reproduces(results[table], expected[measure])
    assert results["protocol"] == {"coco": 1, "detection_limit": 100}


@pytest.mark.parametrize("table", ["bbox", "segm"])
def test_cocoapi_published_numbers(real_data, table):
    folder = real_data / "coco_eval/cocoapi_fake100"
    detections = folder / f"instances_val2014_fake{table}100_results.json"
    results = score(folder / "instances_val2014_100.json", detections)
    assert_reproduces(results[table], json.loads((folder / "expected_pycocotools.json").read_text())[table])


def test_voc_2007(real_data):
    folder = real_data / "voc2007_test"
    results = score(folder / "ImageSets/Main/test.txt", folder / "results")
    assert results["protocol"] == {"voc07": 1}
    for measure, expected in json.loads((folder / "expected_iou_giou.json").read_text()).items():
        assert_reproduces(results[TABLES[measure]], expected)


def test_voc_2007_per_class_as_the_detectors_author_recorded(real_data):
    folder = real_data / "voc2007_test"
    dataset = read_dataset(folder / "ImageSets/Main/test.txt", check_images=False)
    ap50 = average_precision(match(dataset, read_detections(folder / "results", dataset))["bbox"])[:, 0]
    expected = json.loads((folder / "expected_ap50_voc07_11point.json").read_text())
    assert_reproduces(dict(zip(dataset.class_names, ap50, strict=True)), expected["per_class"])
    assert ap50.mean() / 100 == pytest.approx(expected["mAP"], abs=1e-9)
