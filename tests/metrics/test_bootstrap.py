import numpy as np
import pytest
from metrics.references import load, random_case, run_pycocotools

from giou_rcnn.errors import UserError
from giou_rcnn.metrics import (
    SIZES,
    Detections,
    GroundTruth,
    average_precision,
    compare,
    evaluate,
    match,
    resample_images,
)


@pytest.mark.parametrize("seed", range(10))
def test_a_resample_scores_as_pycocotools_does_on_copied_images(tmp_path, seed):
    truth, results = random_case(seed, tied=False)
    dataset, detections = load(tmp_path, truth, results)
    draws = resample_images(len(dataset.image_ids), 1, seed)
    copies = list(enumerate(np.repeat(dataset.image_ids, draws[0]).tolist()))

    def copied(entries):
        chosen = [{**e, "image_id": new} for new, old in copies for e in entries if e["image_id"] == old]
        return [{**entry, "id": number} for number, entry in enumerate(chosen, 1)]

    drawn = {
        **truth,
        "images": [{"id": new} for new, _ in copies],
        "annotations": copied(truth["annotations"]),
    }
    expected = run_pycocotools(drawn, copied(results), "bbox_giou").eval["precision"][..., -1].mean(axis=1)
    record = match(dataset, detections)["bbox_giou"]
    actual = np.stack([average_precision(record, draws, size)[0] for size in SIZES]).T / 100
    np.testing.assert_allclose(np.nan_to_num(actual, nan=-1), expected, atol=1e-12)


def simulate(random, image_count, errors):
    """A test set and one detector per box error. Objects share their image's difficulty."""
    images = np.repeat(np.arange(image_count), random.integers(1, 6, image_count))
    count = len(images)
    classes = random.integers(2, size=count)
    boxes = np.c_[np.arange(count) % 5 * 200.0, np.zeros(count), np.full((count, 2), 50.0)]
    flags = np.zeros(count, bool)
    truth = GroundTruth(
        ["a", "b"], range(image_count), images, classes, boxes, np.full(count, 2500), flags, flags
    )
    shared = random.uniform(0.5, 1.5, image_count)
    detectors = []
    for error in errors:
        difficulty = (shared * random.uniform(0.5, 1.5, image_count))[images]
        found = boxes + random.normal(size=(count, 4)).clip(-3, 3) * error * difficulty[:, None]
        detectors.append(Detections(images, classes, random.random(count) / difficulty, found))
    return truth, detectors


def test_intervals_cover_the_true_difference_95_times_in_100():
    random, errors, trials = np.random.default_rng(0), (3.5, 3.0), 300
    population, detectors = simulate(random, 200_000, errors)
    before, after = (evaluate(population, detections) for detections in detectors)
    covered = []
    for trial in range(trials):
        truth, (a, b) = simulate(random, 150, errors)
        found = compare({"a": match(truth, a), "b": match(truth, b)}, resamples=200, seed=trial)
        covered.append(
            [d.low <= after[d.table][d.metric] - before[d.table][d.metric] <= d.high for d in found]
        )
    coverage = np.mean(covered, axis=0)
    print("coverage of AP and AP75 under IoU and GIoU:", coverage)
    assert coverage == pytest.approx([0.95] * 4, abs=0.035)  # nearly three standard errors


def test_verdicts():
    truth, (good, poor) = simulate(np.random.default_rng(1), 100, (2, 5))
    runs = {"good": match(truth, good), "same": match(truth, good), "poor": match(truth, poor)}
    differences = compare(runs, resamples=100)
    assert differences == compare(runs, resamples=100) != compare(runs, resamples=100, seed=1)
    for found in differences:
        assert found.baseline_score == pytest.approx(evaluate(truth, good)[found.table][found.metric])
        if found.run == "same":
            assert (found.low, found.high, found.distinguishable) == (0, 0, False)
        else:
            assert found.low < found.difference < found.high < 0
            assert found.distinguishable


def test_threads_keep_each_resample_in_its_row():
    truth, (detections,) = simulate(np.random.default_rng(2), 10_000, (3,))
    record, draws = match(truth, detections)["bbox"], resample_images(10_000, 3)
    one_by_one = [average_precision(record, draws[[row]])[0] for row in range(3)]
    np.testing.assert_array_equal(average_precision(record, draws), one_by_one)


def test_one_image_gives_no_interval():
    truth, (a, b) = simulate(np.random.default_rng(1), 1, (2, 5))
    with pytest.raises(UserError, match="two images"):
        compare({"a": match(truth, a), "b": match(truth, b)})
