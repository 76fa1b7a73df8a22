"""The tables `rbox` and `rbox_giou`, against DOTA's rules written out plainly."""

import json
from dataclasses import replace

import numpy as np
import pytest
import shapely
from rotated.geometry import giou, iou, polygon_of

from giou_rcnn.cli import main
from giou_rcnn.data import read_dataset
from giou_rcnn.data.class_files import write_class_files
from giou_rcnn.data.detections import read_detections, write_coco_results
from giou_rcnn.data.masks import decode_mask, encode_mask
from giou_rcnn.data.orientation import as_stored, stored_rotated_box
from giou_rcnn.data.rotation import corners_of, extents_of
from giou_rcnn.errors import UserError
from giou_rcnn.metrics import Detections, GroundTruth, evaluate


def detections_of(images, classes, scores, boxes):
    return Detections(images, classes, scores, extents_of(boxes), rotated_boxes=boxes)


def noisy(truth, seed=0):
    random = np.random.default_rng(seed)
    rows = random.integers(len(truth.boxes), size=3 * len(truth.boxes))
    boxes = truth.rectangles[rows]
    boxes[:, :4] += random.normal(0, 0.1, (len(rows), 4)) * boxes[:, [2, 3, 2, 3]]
    boxes[:, 4] += random.normal(0, 8, len(rows))
    return detections_of(truth.image_index[rows], truth.class_index[rows], random.random(len(rows)), boxes)


def truth_of(boxes, images, classes, difficult):
    columns = images, classes, extents_of(boxes), boxes[:, 2] * boxes[:, 3], np.zeros(len(boxes), bool)
    return GroundTruth(["a", "b"], range(10), *columns, difficult, rotated_boxes=boxes)


@pytest.fixture
def crowded():
    random = np.random.default_rng(1)
    boxes = random.uniform([0, 0, 10, 10, -180], [100, 100, 70, 40, 180], (150, 5))
    return truth_of(boxes, np.arange(150) // 15, random.integers(2, size=150), random.random(150) < 0.2)


def dota_ap(truth, found, overlap, threshold):
    per_class = []
    for category in range(len(truth.class_names)):
        own, taken, outcomes = truth.class_index == category, set(), []
        for row in np.argsort(-found.scores):
            if found.class_index[row] != category:
                continue
            shape, objects = (
                polygon_of(found.rotated_boxes[row]),
                own & (truth.image_index == found.image_index[row]),
            )
            options = [
                (overlap(shape, polygon_of(truth.rotated_boxes[k])), k) for k in np.flatnonzero(objects)
            ]
            best, target = max(options, default=(0, None))
            if best <= threshold:
                outcomes.append(False)
            elif not truth.difficult[target]:
                outcomes.append(target not in taken)
                taken.add(target)
        hits = np.cumsum(outcomes)
        recall, precision = hits / (own & ~truth.difficult).sum(), hits / np.arange(1, len(hits) + 1)
        per_class.append(np.mean([precision[recall >= at].max(initial=0) for at in np.arange(0, 1.1, 0.1)]))
    return 100 * np.mean(per_class)


@pytest.mark.parametrize(("table", "overlap"), [("rbox", iou), ("rbox_giou", giou)])
@pytest.mark.parametrize("percent", [50, 75])
def test_ap_is_that_of_dotas_rules(crowded, table, overlap, percent):
    found = noisy(crowded)
    expected = dota_ap(crowded, found, overlap, percent / 100)
    assert 1 < expected < 99
    assert evaluate(crowded, found, "dota")[table][f"AP{percent}"] == pytest.approx(expected, abs=1e-6)


def test_real_labels_and_task_1_files_give_dotas_ap50(real_data, tmp_path):
    labels = real_data / "parcels/test"
    truth = read_dataset(labels)
    write_class_files(tmp_path / "task1", found := noisy(truth), truth)
    scores = tmp_path / "scores.json"
    assert (
        main(["evaluate", *map(str, [labels, tmp_path / "task1", "--protocol", "dota", "--json", scores])])
        == 0
    )
    assert json.loads(scores.read_text())["rbox"]["AP50"] == pytest.approx(
        dota_ap(truth, found, iou, 0.5), abs=1e-6
    )


@pytest.mark.parametrize(("order", "turn"), [([2, 3], 0), ([2, 3], 180), ([3, 2], 90), ([3, 2], -270)])
def test_a_box_scores_the_same_however_it_is_written(crowded, order, turn):
    def rewritten(boxes):
        return np.c_[boxes[:, :2], boxes[:, order], boxes[:, 4] + turn]

    found = noisy(crowded)
    other = replace(found, rotated_boxes=rewritten(found.rotated_boxes))
    perfect = detections_of(
        crowded.image_index, crowded.class_index, np.ones(150), rewritten(crowded.rectangles)
    )
    for table in "rbox", "rbox_giou":
        assert evaluate(crowded, other)[table] == pytest.approx(evaluate(crowded, found)[table], nan_ok=True)
        assert evaluate(crowded, perfect)[table]["AP"] == 100


def test_an_overlap_of_exactly_a_half_passes_cocos_rules_and_not_dotas():
    zero = np.zeros(1, int)
    truth = truth_of(np.array([[50.0, 50, 40, 20, 33]]), zero, zero, np.zeros(1, bool))
    found = detections_of(zero, zero, np.ones(1), np.array([[50.0, 50, 20, 20, 33]]))
    assert [round(evaluate(truth, found, rules)["rbox"]["AP50"]) for rules in ("coco", "dota")] == [100, 0]


@pytest.mark.parametrize("encoded", [False, True])
def test_a_mask_counts_as_its_smallest_rectangle(crowded, encoded):
    outline = [10.0, 30, 60, 8, 90, 40, 70, 70, 40, 72]
    mask = encode_mask(decode_mask([outline], 100, 100)) if encoded else [outline]
    rectangles = replace(crowded, masks=[mask, None]).rectangles
    hull = shapely.Polygon(np.reshape(outline, (-1, 2)))
    areas = [shapely.affinity.rotate(hull, degrees).envelope.area for degrees in np.arange(0, 90, 0.05)]
    assert rectangles[0, 2:4].prod() == pytest.approx(min(areas), rel=0.04 if encoded else 2e-3)
    assert polygon_of(rectangles[0]).buffer(2 if encoded else 1e-9).contains(hull)
    np.testing.assert_array_equal(rectangles[1:], crowded.rotated_boxes[1:])


def test_every_form_of_file_gives_the_same_scores(bars, tmp_path, capsys):
    truth = read_dataset(bars / "val")
    write_coco_results(tmp_path / "ours.json", found := noisy(truth), truth)
    write_class_files(tmp_path / "task1", found, truth)
    results = json.loads((tmp_path / "ours.json").read_text())
    (tmp_path / "stock.json").write_text(json.dumps([each | {"bbox": each.pop("rbox")} for each in results]))
    for name in "ours.json", "task1", "stock.json":
        again = evaluate(truth, read_detections(tmp_path / name, truth))
        for table in "rbox", "bbox":
            assert again[table] == pytest.approx(evaluate(truth, found)[table], nan_ok=True)
    assert main(["compare", *map(str, [bars / "val", tmp_path / "task1", tmp_path / "ours.json"])]) == 0
    assert "AP under Rotated GIoU" in capsys.readouterr().out

    (tmp_path / "mixed.json").write_text(json.dumps([results[0], results[1] | {"rbox": [5, 5, 2, 2, 10]}]))
    with pytest.raises(UserError, match="1 of 2 detections have no rotated box"):
        read_detections(tmp_path / "mixed.json", truth)


@pytest.mark.parametrize("orientation", range(5, 9))
def test_an_exif_turn_is_undone(orientation):
    def drawn(box, *size):
        return decode_mask([corners_of(np.array([box], float)).ravel().tolist()], *size)

    box = [90, 60, 100, 30, 25]
    expected = as_stored(drawn(box, 140, 200), orientation)
    assert (drawn(stored_rotated_box(box, orientation, 200, 140), 200, 140) != expected).sum() < 100


def test_task_1_files_as_people_save_them(bars, tmp_path):
    truth = read_dataset(bars / "val")
    write_class_files(tmp_path, found := noisy(truth), truth)
    lines = [line.split() for line in (tmp_path / "Task1_bar.txt").read_text().splitlines()]

    def read(name, change):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        (folder / name).write_text("".join(" ".join(change(line)) + "\r\n" for line in lines))
        return evaluate(truth, read_detections(folder, truth))["rbox"]["AP"]

    assert read("bar.txt", lambda line: [line[0] + ".png", *line[1:]]) == evaluate(truth, found)["rbox"]["AP"]
    with pytest.raises(UserError, match="do not go round a box"):
        read("Task1_bar.txt", lambda line: [line[0], *line[2:], line[1]])
    with pytest.raises(UserError, match="name a folder"):
        read_detections(tmp_path / "Task1_bar.txt", truth)
