import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from study.simulated import detect

from giou_rcnn.metrics import GroundTruth, average_precision, match, resample_images
from giou_rcnn.study.intervals import compare_arms

IMAGES = 40
DRAWS = np.vstack([np.ones(IMAGES, np.int32), resample_images(IMAGES, 100)])
STUDIES = 400


def simulate(random, gains, seeds, run=0.5, liking=0.0):
    """Means over images. `liking` is how much each arm suits each image, whatever the seed."""
    arms = len(gains)
    per_image = (
        np.reshape(gains, (arms, 1, 1))
        + random.normal(0, 10, IMAGES)
        + random.normal(0, 2, (seeds, 1))
        + random.normal(size=(arms, seeds, 1)) * np.reshape(run, (-1, 1, 1))
        + random.normal(0, liking, (arms, 1, IMAGES))
        + random.normal(0, 1, (arms, seeds, IMAGES))
    )
    return {str(arm): dict(enumerate(runs @ DRAWS.T / IMAGES)) for arm, runs in enumerate(per_image)}


def studies(*arguments, **noise):
    random = np.random.default_rng(0)
    return [compare_arms(simulate(random, *arguments, **noise), IMAGES) for _ in range(STUDIES)]


@pytest.mark.parametrize("arms, seeds", [(2, 2), (2, 3), (4, 2), (4, 3)])
@pytest.mark.parametrize("run, liking", [(1, 0), (0, 5), (0.5, 3)], ids=["seeds", "images", "both"])
def test_equal_arms_are_rarely_called_different(arms, seeds, run, liking):
    found = studies([0] * arms, seeds, run=run, liking=liking)
    false_alarms = sum(any(interval.measurable for interval in study.values()) for study in found)
    assert false_alarms <= stats.binom.ppf(0.99, STUDIES, 0.05)


def test_one_erratic_arm_is_not_trusted_for_the_others_steadiness():
    found = studies([0] * 5, 2, run=[0, 0, 0, 0, 3])
    assert sum(study["4", "0"].measurable for study in found) <= stats.binom.ppf(0.99, STUDIES, 0.05)


def test_a_real_difference_is_found_and_covered():
    found = [study["3", "0"] for study in studies([0, 0, 0, 3], 3)]
    assert np.mean([interval.low > 0 for interval in found]) > 0.8
    assert np.mean([interval.low < 3 < interval.high for interval in found]) > 0.95


def test_through_real_ap_only_the_tighter_detector_stands_out():
    random = np.random.default_rng(0)
    boxes, never = random.uniform(20, 200, (3 * IMAGES, 4)), np.zeros(3 * IMAGES, bool)
    images = np.repeat(np.arange(IMAGES), 3)
    truth = GroundTruth(["a"], range(IMAGES), images, 0 * images, boxes, boxes[:, 2:].prod(1), never, never)

    def ap(error):
        record = match(truth, detect(truth, error * random.lognormal(0, 0.03), random))["bbox"]
        return average_precision(record, DRAWS[:21]).mean(axis=(1, 2))

    errors = {"first": 0.08, "same": 0.08, "tighter": 0.05}
    found = [
        compare_arms({arm: {seed: ap(error) for seed in range(3)} for arm, error in errors.items()}, IMAGES)
        for _ in range(20)
    ]
    assert sum(study["same", "first"].measurable for study in found) <= 1
    assert sum(study["tighter", "first"].low > 0 for study in found) >= 16


def test_two_arms_on_uniform_images_get_the_paired_t_interval():
    first, second = [50.0, 52.0, 49.5], [51.0, 53.5, 50.0]
    arms = {
        name: {seed: np.full(9, value) for seed, value in enumerate(values)}
        for name, values in (("first", first), ("second", second))
    }
    interval = compare_arms(arms, IMAGES)["second", "first"]
    assert (interval.low, interval.high) == pytest.approx(
        stats.ttest_rel(second, first).confidence_interval()
    )


def test_one_seed_shows_no_difference_however_large():
    interval = compare_arms(simulate(np.random.default_rng(0), [0, 30], 1), IMAGES)["1", "0"]
    assert interval.low > 0 and not interval.measurable


def test_one_image_gives_no_interval():
    interval = compare_arms(simulate(np.random.default_rng(0), [0, 30], 3), images=1)["1", "0"]
    assert math.isnan(interval.low) and not interval.measurable


@given(st.lists(st.sets(st.integers(0, 2)), min_size=2, max_size=4))
def test_only_shared_seeds_are_paired(finished):
    whole = simulate(np.random.default_rng(0), [0] * len(finished), 3)
    arms = {
        arm: {seed: whole[arm][seed] for seed in seeds} for arm, seeds in zip(whole, finished, strict=True)
    }
    interval, shared = compare_arms(arms, IMAGES).get(("1", "0")), finished[0] & finished[1]
    assert (interval.seeds if interval else 0) == len(shared)
    if interval:
        expected = np.mean([whole["1"][seed][0] - whole["0"][seed][0] for seed in shared])
        assert interval.low < interval.difference == pytest.approx(expected)


def test_a_collapsed_run_does_not_hide_the_other_arms_difference():
    arms = simulate(np.random.default_rng(0), [0, 3, 0], 3, run=0.2)
    arms["2"][0] = arms["2"][0] - 45
    found = compare_arms(arms, IMAGES)
    assert found["1", "0"].measurable
    assert found["2", "0"].high - found["2", "0"].low > 45
