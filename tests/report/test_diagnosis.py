"""The figures of a report, against tidecv, pycocotools and plain counting."""

import json
from collections import Counter

import numpy as np
import pytest
import tidecv
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from giou_rcnn.data import read_dataset
from giou_rcnn.data.detections import read_detections
from giou_rcnn.metrics import from_arrays, match
from giou_rcnn.metrics.diagnosis import diagnose

TIDE_NAMES = {
    "Cls": "class",
    "Loc": "location",
    "Both": "both",
    "Dupe": "duplicate",
    "Bkg": "background",
    "Miss": "miss",
}


def diagnosed(truth, detections, **options):
    return diagnose(truth, detections, match(truth, detections), **options)


def by_tidecv(truth, found):
    labels, guesses = tidecv.Data("labels"), tidecv.Data("guesses", max_dets=10_000)
    labels.max_dets = guesses.max_dets
    for image, category, box in zip(truth.image_index, truth.class_index, truth.boxes.tolist(), strict=True):
        labels.add_ground_truth(image, category, box)
    for row in np.flatnonzero(np.isin(found.class_index, truth.class_index)):
        guesses.add_detection(
            found.image_index[row], found.class_index[row], found.scores[row], found.boxes[row].tolist()
        )
    tide = tidecv.TIDE()
    tide.evaluate(labels, guesses, mode=tide.BOX)
    return {TIDE_NAMES[name]: lost for name, lost in tide.get_main_errors()["guesses"].items()}


def scenes(seed):
    random, targets, predictions = np.random.default_rng(seed), [], []
    for _ in range(40):
        starts = random.uniform(0, 200, (6, 2))
        boxes, labels = np.c_[starts, starts + random.uniform(20, 60, (6, 2))], random.integers(3, size=6)
        rows = random.integers(6, size=14)
        shifts = np.tile(random.normal(0, 1, (14, 2)) * random.choice([2, 12, 60], (14, 1)), 2)
        guessed = np.where(random.random(14) < 0.25, random.integers(3, size=14), labels[rows])
        targets.append({"boxes": boxes, "labels": labels})
        predictions.append({"boxes": boxes[rows] + shifts, "labels": guessed, "scores": random.random(14)})
    return from_arrays(targets, predictions, list("abc"))


@pytest.mark.parametrize("seed", range(3))
def test_each_kind_of_error_costs_what_tidecv_says(seed):
    expected = by_tidecv(*scenes(seed))
    assert min(expected.values()) > 0.1
    # Its recall points are k / 100, and pycocotools' are a rounding error off those.
    assert diagnosed(*scenes(seed))["ap50_lost"] == pytest.approx(expected, abs=0.1)


@pytest.fixture(scope="module")
def real(real_data, tmp_path_factory):
    """A Faster R-CNN's detections, without crowds, which TIDE has its own rules for."""
    source, folder = real_data / "coco_eval/quickstart_frcnn", tmp_path_factory.mktemp("real")
    labels = json.loads((source / "gt.json").read_text())
    labels["annotations"] = [each for each in labels["annotations"] if not each.get("iscrowd")]
    images, classes = ({each[key] for each in labels["annotations"]} for key in ("image_id", "category_id"))
    found = json.loads((source / "results_bbox.json").read_text())
    found = [each for each in found if each["image_id"] in images and each["category_id"] in classes]
    (folder / "gt.json").write_text(json.dumps(labels | {"info": {}}))
    (folder / "found.json").write_text(json.dumps(found))
    truth = read_dataset(folder / "gt.json", check_images=False)
    return folder, truth, read_detections(folder / "found.json", truth)


def test_real_errors_cost_what_tidecv_says(real):
    assert diagnosed(*real[1:])["ap50_lost"] == pytest.approx(by_tidecv(*real[1:]), abs=0.02)


def test_the_threshold_has_the_best_f1_of_pycocotools_matches(real):
    labels = COCO(real[0] / "gt.json")
    reference = COCOeval(labels, labels.loadRes(str(real[0] / "found.json")), "bbox")
    reference.params.areaRng = reference.params.areaRng[:1]
    reference.evaluate()
    images = list(filter(None, reference.evalImgs))
    scores = np.concatenate([each["dtScores"] for each in images])
    right = np.concatenate([each["dtMatches"][0] for each in images]) > 0
    classes = np.concatenate([[each["category_id"]] * len(each["dtScores"]) for each in images])
    objects = Counter(each["category_id"] for each in labels.anns.values())

    diagnosis = diagnosed(*real[1:])

    def f1_at(threshold):
        kept = [(scores > threshold) & (classes == category) for category in objects]
        own = [
            200 * right[rows].sum() / (rows.sum() + n) for rows, n in zip(kept, objects.values(), strict=True)
        ]
        return np.average(own, weights=list(objects.values()))

    f1 = list(map(f1_at, diagnosis["curves"]["threshold"]))
    assert diagnosis["curves"]["f1"] == pytest.approx(f1, abs=0.01)
    assert diagnosis["f1"] == pytest.approx(max(f1))
    assert diagnosis["precision"] == pytest.approx(100 * right[scores > diagnosis["threshold"]].mean())
    cells = diagnosis["confusion"]
    assert sum(each["count"] for each in cells if each["labelled"]) == len(labels.anns)
    assert sum(each["count"] for each in cells if each["detected"]) == (scores > diagnosis["threshold"]).sum()


def square(x):
    return [x, 0, x + 10, 10]


def test_one_scene_with_each_mistake():
    targets = {"boxes": [square(x) for x in (0, 20, 40, 60)], "labels": [0, 0, 1, 1], "iscrowd": [0, 0, 0, 1]}
    found = {"boxes": [square(x) for x in (0, 20, 60, 90, 120)], "labels": [0, 1, 1, 0, 0]}
    diagnosis = diagnosed(
        *from_arrays([targets], [found | {"scores": [0.6, 0.9, 0.9, 0.8, 0.2]}], ["cat", "dog"])
    )
    assert diagnosis["threshold"] == pytest.approx(0.4, abs=0.011)
    assert {(each["labelled"], each["detected"]): each["count"] for each in diagnosis["confusion"]} == {
        ("cat", "cat"): 1,
        ("cat", "dog"): 1,
        ("dog", None): 1,
        (None, "cat"): 1,
    }
    assert [(each["missed"], each["wrong"]) for each in diagnosis["worst_images"]] == [(2, 2)]
    assert [each["detections"][0]["rbox"] for each in diagnosis["unlabelled"]] == [[95, 5, 10, 10, 0]]


@pytest.mark.parametrize(
    ("scores", "least", "low", "high"),
    [
        ([90, 30], 0, 30, 90),
        ([0.9996, 0.9993], 0, 0.9993, 0.9996),
        ([0.99, 0.975], None, 0.975, 0.99),
        ([0.07, 0.01], 0.05, 0.05, 0.07),
    ],
)
def test_the_threshold_lies_where_the_detector_has_scores(scores, least, low, high):
    found = {"boxes": [square(0), square(50)], "labels": [0, 0], "scores": scores}
    columns = from_arrays([{"boxes": [square(0)], "labels": [0]}], [found])
    assert low <= diagnosed(*columns, least_score=least)["best_threshold"] < high


def test_detections_that_were_cut_get_no_threshold_far_under_them():
    found = {"boxes": [square(0), square(20)], "labels": [0, 0], "scores": [0.98, 0.975]}
    assert diagnosed(*from_arrays([found], [found]))["best_threshold"] == 0.97


def test_the_threshold_does_not_drop_a_class_with_low_scores():
    """Pooled over both, F1 would be highest above the dogs' scores."""
    targets = {"boxes": [square(20 * place) for place in range(8)], "labels": [0] * 4 + [1] * 4}
    found = {"boxes": [square(20 * place) for place in range(20)], "labels": [0] * 4 + [1] * 16}
    diagnosis = diagnosed(*from_arrays([targets], [found | {"scores": [0.9] * 4 + [0.4] * 16}]))
    assert [each["recall"] for each in diagnosis["classes"]] == [100, 100]
