"""The measure of fit alone, and the forecast of what would settle a comparison."""

import numpy as np
import pytest
import torch
from scipy import stats
from study.simulated import detect
from torchvision.ops import box_convert, box_iou

from giou_rcnn.engine.history import MeanStorage
from giou_rcnn.metrics import GroundTruth, match, resample_images
from giou_rcnn.modeling.overlap_log import log_overlaps
from giou_rcnn.ops import Overlap
from giou_rcnn.study.intervals import Interval, compare_arms
from giou_rcnn.study.localisation import mean_overlaps, overlaps_by_object
from giou_rcnn.study.outlook import needed, outlook
from giou_rcnn.study.runs import Outcome

IMAGES = 40
DRAWS = np.vstack([np.ones(IMAGES, np.int32), resample_images(IMAGES, 100)])


def scattered(random):
    images, never = np.repeat(np.arange(IMAGES), 3), np.zeros(3 * IMAGES, bool)
    boxes = random.uniform(20, 200, (3 * IMAGES, 4)) + np.outer(np.arange(3 * IMAGES) % 3, [1000, 0, 0, 0])
    return GroundTruth(["a"], range(IMAGES), images, 0 * images, boxes, boxes[:, 2:].prod(1), never, never)


def test_the_mean_is_torchvisions_over_the_objects_that_every_run_finds():
    truth = scattered(random := np.random.default_rng(0))
    expected, overlaps = [], {}
    for seed in range(2):
        found = detect(truth, 0.13, random)
        found.boxes[len(truth.boxes) :] += 5000
        corners = (box_convert(torch.tensor(each.boxes), "xywh", "xyxy") for each in (truth, found))
        expected.append(box_iou(*corners).diag().numpy())
        overlaps[seed] = overlaps_by_object(match(truth, found)["bbox"])
    means, common = mean_overlaps({"a": overlaps}, truth.image_index, DRAWS)
    assert common.tolist() == (np.min(expected, axis=0) >= 0.5).tolist() and not common.all()
    for draw in 0, 1:
        weights = DRAWS[draw, truth.image_index] * common
        assert means["a"][1][draw] == pytest.approx(100 * np.average(expected[1], weights=weights))


def study(random, errors):
    """Each loss suits some images, and each run is a little better or worse."""
    truth, overlaps = scattered(random), {}
    for arm, error in enumerate(errors):
        liking = random.lognormal(0, 0.15, IMAGES)[truth.image_index]
        for seed in range(3):
            own = np.r_[error * liking * random.lognormal(0, 0.03), np.zeros(len(liking) // 4)]
            record = match(truth, detect(truth, own, random))["bbox"]
            overlaps.setdefault(str(arm), {})[seed] = overlaps_by_object(record)
    means, common = mean_overlaps(overlaps, truth.image_index, DRAWS)
    return compare_arms(means, len(set(truth.image_index[common])))


def test_equal_losses_are_rarely_called_different_and_a_tighter_one_is_found():
    random = np.random.default_rng(0)
    alarms = sum(any(each.measurable for each in study(random, [0.08] * 3).values()) for _ in range(200))
    print(f"{alarms} false alarms in 200 studies")
    assert alarms <= stats.binom.ppf(0.99, 200, 0.05)
    assert sum(study(random, [0.08, 0.05])["1", "0"].low > 0 for _ in range(20)) >= 16


def paired_t(seeds, deviation):
    return stats.t.ppf(0.975, seeds - 1) * deviation / seeds**0.5


def test_the_forecast_is_where_a_paired_t_interval_first_excludes_zero():
    margin = paired_t(3, 1.0)
    interval = Interval(0.6, 0.6 - margin, 0.6 + margin, 3, margin, 0.0)
    assert needed(interval, 2) == (next(seeds for seeds in range(3, 99) if paired_t(seeds, 1.0) < 0.6), 1)
    runs = [Outcome(arm, seed, "finished", seconds=120) for arm in "ab" for seed in range(3)]
    assert "11 more seeds (44 minutes" in outlook("b", "a", interval, runs)
    assert "8 times as many images" in outlook("b", "a", Interval(1.001, -1, 3, 3, 0.0, 2.0), runs)
    assert "over 100 seeds" in outlook("b", "a", Interval(0.01, -1, 1, 3, 1.0, 0.0), runs)


def test_the_share_of_boxes_that_miss_their_target_is_logged():
    boxes = torch.tensor([[0.0, 0, 2, 2], [5, 5, 6, 6], [1, 1, 3, 3], [0, 0, 1, 1], [7, 7, 9, 9]])
    with MeanStorage() as storage:
        log_overlaps("head", Overlap(boxes, boxes[:1]), torch.tensor([True] * 4 + [False]))
    assert storage.take_means()["head/fg_disjoint"] == 0.25
