"""`evaluate` and `compare`, and the files that they read."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from metrics.references import SIDE, load, random_case, run_pycocotools, save

from giou_rcnn.cli import main
from giou_rcnn.data import read_dataset
from giou_rcnn.data.class_files import write_class_files
from giou_rcnn.data.detections import read_detections
from giou_rcnn.errors import UserError
from giou_rcnn.metrics import format_results

TRUTH, RESULTS = random_case(3)
FIRST = RESULTS[0]


@pytest.fixture
def run(capsys):
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture
def truth(tmp_path):
    return save(tmp_path, "gt.json", TRUTH)


def assert_same(actual, expected):
    for column in ("image_index", "class_index", "scores", "boxes"):
        np.testing.assert_array_equal(getattr(actual, column), getattr(expected, column))


def test_evaluate_prints_and_saves_the_same_table(run, truth, tmp_path):
    code, out, _ = run("evaluate", truth, save(tmp_path, "a.json", RESULTS), "--json", tmp_path / "out.json")
    saved = json.loads((tmp_path / "out.json").read_text())
    expected = [100 * run_pycocotools(TRUTH, RESULTS, table).stats[0] for table in ("bbox", "bbox_giou")]
    assert code == 0
    assert [saved["bbox"]["AP"], saved["bbox_giou"]["AP"]] == pytest.approx(expected)
    assert out.splitlines()[2].split()[:3] == ["AP", *(f"{value:.2f}" for value in expected)]
    assert out.strip() == format_results(saved)


@pytest.mark.parametrize(("name", "title"), [("coco", "COCO"), ("voc07", "11 points"), ("voc", "area under")])
def test_the_protocol_is_named_and_no_detections_is_zero(run, truth, tmp_path, name, title):
    code, out, _ = run("evaluate", truth, save(tmp_path, "a.json", []), "--protocol", name)
    assert code == 0 and title in out.splitlines()[0]
    assert out.splitlines()[2].split()[:3] == ["AP", "0.00", "0.00"]


def test_compare_gives_verdicts_in_words(run, truth, tmp_path):
    perfect = [{**annotation, "score": 1} for annotation in TRUTH["annotations"] if not annotation["iscrowd"]]
    files = [
        save(tmp_path, f"{i}.json", results) for i, results in enumerate([RESULTS, perfect, RESULTS, []])
    ]
    code, out, _ = run("compare", truth, *files, "--resamples", 100, "--json", tmp_path / "out.json")
    verdicts = [line.split("   ")[-1] for line in out.splitlines() if line.startswith("AP under GIoU")]
    assert code == 0 and "not the training seed" in out
    assert verdicts == ["B is better", "cannot be told from zero", "A is better"]
    first = json.loads((tmp_path / "out.json").read_text())["differences"][0]
    assert first["difference"] == pytest.approx(100 - 100 * run_pycocotools(TRUTH, RESULTS, "bbox").stats[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([{**FIRST, "image_id": 999}], "unknown image 999"),
        ([{**FIRST, "category_id": 0}], "unknown category 0"),
        ([{**FIRST, "category_id": 0, "category_name": "class3"}], "unknown category 0"),
        ([{**FIRST, "score": float("nan")}], "holds NaN"),
        ([{**FIRST, "score": "nan"}], "score that is NaN"),
        ([{**FIRST, "bbox": [0, 0, float("inf"), 1]}], "holds Infinity"),
        ([{**FIRST, "bbox": [0, 0, -5, 1]}], "negative width"),
        ([{**FIRST, "bbox": [0, 0, 5]}], "$[0].bbox"),
        ([FIRST] * 5000 + [{**FIRST, "score": None}], "$[5000].score"),
        ([FIRST, {**FIRST, "bbox": None}], "1 of 2 detections have no bbox"),
        ([{**FIRST, "bbox": [0.1, 0.2, 0.5, 0.5]}] * 30, "fractions of the image"),
        ([{**FIRST, "bbox": [150, 150, 200, 220]}] * 30, "x1, y1, x2, y2"),
        (TRUTH, "Is this the ground truth?"),
        (json.dumps(RESULTS * 100)[:-30], "truncated"),
        ("", "not COCO results"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_detections_get_one_line(run, truth, tmp_path, content, message):
    (tmp_path / "bad.json").write_text(content if isinstance(content, str) else json.dumps(content))
    code, out, err = run("evaluate", truth, tmp_path / "bad.json")
    assert (code, out, len(err.splitlines())) == (1, "", 1)
    assert message in err and "bad.json" in err


def test_bad_arguments_get_one_line(run, truth, tmp_path):
    a, b = save(tmp_path, "a.json", RESULTS), save(tmp_path, "b.json", RESULTS)
    unlabelled = save(tmp_path, "test.json", {**TRUTH, "annotations": []})
    for arguments, message in [
        (["evaluate", a, truth], "swapped"),
        (["evaluate", truth, tmp_path / "absent.json"], "absent.json"),
        (["evaluate", unlabelled, a], "no labels"),
        (["evaluate", truth, a, "--json", a], "overwrite"),
        (["evaluate", truth, a, "--max-detections", 0], "at least 1"),
        (["compare", truth, a, a], "given twice"),
        (["compare", truth, a, b, "--resamples", 5], "at least 100"),
    ]:
        code, _, err = run(*arguments)
        assert code == 1 and message in err and len(err.splitlines()) == 1


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"size": [SIDE, 10], "counts": "0"}, "height and width"),
        ({"size": [SIDE, SIDE], "counts": "b'0123'"}, "do not fill"),
        ({"size": [SIDE, SIDE], "counts": [5, 5]}, "do not fill"),
        ({"size": [SIDE, SIDE], "counts": [-5, 5]}, "not COCO results"),
    ],
)
def test_damaged_masks_are_refused(run, tmp_path, mask, message):
    annotations = [{**each, "segmentation": [[20, 20, 40, 20, 40, 40]]} for each in TRUTH["annotations"]]
    truth = save(tmp_path, "gt.json", {**TRUTH, "annotations": annotations})
    code, _, err = run("evaluate", truth, save(tmp_path, "a.json", [{**FIRST, "segmentation": mask}]))
    assert code == 1 and message in err


@pytest.mark.parametrize(
    "respell",
    [
        lambda results: "\ufeff" + json.dumps(results, indent=1),
        lambda results: json.dumps(
            [{**r, "image_id": str(r["image_id"]), "score": str(r["score"])} for r in results]
        ),
        lambda results: json.dumps([{**r, "category_id": float(r["category_id"])} for r in results]),
        lambda results: json.dumps([{**r, "parts": [{}] * 30, "note": "},{"} for r in results]),
        lambda results: json.dumps({"annotations": results}),
    ],
)
def test_other_spellings_of_a_long_file_read_the_same(tmp_path, respell):
    results = RESULTS * 100
    dataset, expected = load(tmp_path, TRUTH, results)
    assert expected.boxes.tolist() == [result["bbox"] for result in results]
    (tmp_path / "other.json").write_text(respell(results), encoding="utf-8")
    assert_same(read_detections(tmp_path / "other.json", dataset), expected)


def test_detections_saved_as_a_data_set_are_matched_by_name(tmp_path):
    dataset, expected = load(tmp_path, TRUTH, RESULTS)
    renumbered = {
        "images": [{**image, "id": image["id"] + 1} for image in TRUTH["images"]],
        "categories": [{**category, "id": category["id"] + 1} for category in TRUTH["categories"]],
        "annotations": [
            {**r, "image_id": r["image_id"] + 1, "category_id": r["category_id"] + 1} for r in RESULTS
        ],
    }
    assert_same(read_detections(save(tmp_path, "other.json", renumbered), dataset), expected)


def test_real_detections_saved_as_a_data_set(real_data, run, tmp_path):
    folder = real_data / "exports/handmade_coco"
    truth, found = folder / "toy_example_coco.JSON", folder / "coco_dets.json"
    assert run("evaluate", truth, found, "--json", tmp_path / "out.json")[0] == 0
    labels = json.loads(truth.read_text())
    for annotation in labels["annotations"]:
        annotation["id"] += 1  # pycocotools takes id 0 for "unmatched"
    expected = run_pycocotools(labels, json.loads(found.read_text())["annotations"], "bbox").stats[0]
    assert json.loads((tmp_path / "out.json").read_text())["bbox"]["AP"] == pytest.approx(100 * expected)


def test_comp4_keeps_awkward_names(tmp_path):
    dataset, detections = load(tmp_path, TRUTH, [result for result in RESULTS if result["category_id"] != 8])
    names = [f"my image {i}" for i in dataset.image_ids]
    dataset = replace(dataset, image_ids=names, class_names=["tv/monitor", "traffic_light", "light"])
    write_class_files(tmp_path / "comp4", detections, dataset)
    read = read_detections(tmp_path / "comp4", dataset)

    def rows(found):
        return sorted(np.c_[found.image_index, found.class_index, found.scores, found.boxes].tolist())

    assert rows(read) == rows(detections)


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("comp4_det_test_class3.txt", "{} 0.5 1 1 9", "line 1"),
        ("comp4_det_test_class3.txt", "{} nan 1 1 9 9", "score that is NaN"),
        ("comp4_det_test_class3.txt", "x{} 0.5 1 1 9 9", "unknown image"),
        ("comp4_det_test_zebra.txt", "{} 0.5 1 1 9 9", "class 'zebra'"),
        ("comp4_det_test_class3.txt", "{} 0.5 1 1 9 9", "no file for class7"),
        ("notes.txt", "", "no comp4"),
    ],
)
def test_bad_comp4_is_refused(truth, tmp_path, name, line, message):
    (tmp_path / name).write_text(line.format(FIRST["image_id"]))
    if not message.startswith("no "):
        (tmp_path / "comp4_det_test_class7.txt").touch()
    with pytest.raises(UserError, match=message):
        read_detections(tmp_path, read_dataset(truth, check_images=False))


@pytest.mark.parametrize("command", ["evaluate", "compare"])
def test_json_replaces_only_its_own_unchanged_output(run, truth, tmp_path, command):
    found = [save(tmp_path, name, RESULTS) for name in ("a.json", "b.json")[: 1 + (command == "compare")]]
    labels, scores, link = (
        save(tmp_path, "train.json", TRUTH),
        tmp_path / "scores.json",
        tmp_path / "link.json",
    )
    link.symlink_to(scores)
    assert [run(command, truth, *found, "--json", path)[0] for path in (labels, scores, link)] == [1, 0, 0]
    assert link.is_symlink() and json.loads(labels.read_text()) == TRUTH
    scores.write_text("notes")
    assert (run(command, truth, *found, "--json", scores)[0], scores.read_text()) == (1, "notes")


def test_json_can_go_down_a_pipe(truth, tmp_path):
    command = [
        "-m",
        "giou_rcnn",
        "evaluate",
        truth,
        save(tmp_path, "a.json", RESULTS),
        "--json",
        "/dev/stdout",
    ]
    assert b'"bbox_giou": {' in subprocess.check_output([sys.executable, *command])
