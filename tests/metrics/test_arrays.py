"""Cases that can be checked by hand, through the call on arrays."""

import math
import subprocess
import sys

import numpy as np
import pytest

from giou_rcnn.errors import UserError
from giou_rcnn.metrics import detection_limit, evaluate_arrays, format_results, from_arrays

BOX = [10, 10, 50, 50]


def objects(boxes, **columns):
    return [{"boxes": boxes, "labels": [0] * len(boxes), **columns}]


def found(boxes, **columns):
    return objects(boxes, **{"scores": np.linspace(0.9, 0.1, len(boxes)), **columns})


def grid(count):
    return [[10 * i, 0, 10 * i + 8, 8] for i in range(count)]


def test_a_diagonal_shift_costs_more_under_giou():
    # IoU = 1156 / 2044 = 0.566, and GIoU = 0.566 - 72 / 2116 = 0.532.
    results = evaluate_arrays(objects([BOX]), found([[16, 16, 56, 56]]))
    assert (results["bbox"]["AP"], results["bbox_giou"]["AP"]) == pytest.approx((20, 10))
    assert (results["bbox"]["AP55"], results["bbox_giou"]["AP55"]) == pytest.approx((100, 0))
    assert "bbox_giou_paper" not in results


def test_a_detection_in_a_crowd_is_wrong_only_by_the_papers_rule():
    truth = objects([BOX, [100, 100, 200, 200]], iscrowd=[0, 1])
    results = evaluate_arrays(truth, found([[120, 120, 140, 140], BOX]))
    assert [results[table]["AP"] for table in ("bbox", "bbox_giou", "bbox_giou_paper")] == [100, 100, 50]


@pytest.mark.parametrize("protocol", ["coco", "voc07", "voc"])
def test_difficult_objects_are_neither_wanted_nor_held_against(protocol):
    hard = [100, 100, 200, 200]
    truth = objects([BOX, hard, [300, 300, 400, 400]], difficult=[0, 1, 1])
    assert evaluate_arrays(truth, found([hard, hard, BOX]), protocol=protocol)["bbox"]["AP"] == 100


@pytest.mark.parametrize("protocol", ["coco", "voc07", "voc"])
def test_a_class_without_objects_is_left_out_of_the_mean(protocol):
    results = evaluate_arrays(objects([BOX]), found([BOX, BOX], labels=[1, 0]), ["cat", "dog"], protocol)
    assert results["bbox"]["AP"] == results["bbox"]["AP-cat"] == 100
    assert math.isnan(results["bbox"]["AP-dog"])


def test_no_detections_is_zero():
    results = evaluate_arrays(objects([BOX]), found([]))
    assert results["bbox"]["AP"] == results["bbox_giou"]["AR100"] == 0


@pytest.mark.parametrize(("count", "limit"), [(0, 100), (100, 100), (101, 200), (198, 300)])
def test_detection_limit(count, limit):
    assert detection_limit(from_arrays(objects(grid(count)), found([]))[0]) == limit


def test_crowded_images_can_reach_100_and_the_table_says_why():
    truth, predictions = objects(grid(150)), found(grid(150))
    results = evaluate_arrays(truth, predictions)
    assert results["bbox"]["AP"] == results["bbox"]["AR300"] == 100
    assert "raised from COCO's 100 to 300" in format_results(results)
    capped = evaluate_arrays(truth, predictions, limit=100)
    assert capped["bbox"]["AP"] == pytest.approx(100 * 67 / 101)
    assert "Left out: detections over the limit (50)" in format_results(capped)


def test_a_pile_of_equal_boxes_is_matched_one_to_one():
    assert evaluate_arrays(objects([BOX] * 40), found([BOX] * 40))["bbox_giou"]["AP"] == 100


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        (found([BOX]) * 2, "targets for 1 images and predictions for 2"),
        (objects([BOX]), r"predictions\[0\] has no 'scores'"),
        (found([BOX], scores=[0.5, 0.4]), "shape"),
        (found([BOX], scores=[np.nan]), "score that is NaN"),
        (found([[0, 0, np.inf, 1]]), "coordinate"),
        (found([[50, 50, 10, 10]]), "negative width"),
        (found([BOX], labels=[1]), "class outside 0..0"),
        (found([BOX], labels=[0.5]), "whole numbers"),
    ],
)
def test_bad_arrays_are_refused(predictions, message):
    with pytest.raises(UserError, match=message):
        evaluate_arrays(objects([BOX]), predictions, ["cat"])


def test_import_needs_neither_torch_nor_a_place_for_the_cache():
    script = """
import sys
from numba.core import caching
caching.CacheImpl._locator_classes = []  # as when no folder can be written to
import giou_rcnn.data.detections
from giou_rcnn.jit import compiled
assert compiled(lambda a: a + 1)(1) == 2 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("protocol", ["coco", "voc"])
def test_an_overlap_of_exactly_one_half_matches_as_in_pycocotools_and_the_devkit(protocol):
    assert (
        evaluate_arrays(objects([BOX]), found([[10, 10, 50, 30]]), protocol=protocol)["bbox"]["AP50"] == 100
    )
