"""report.html, from `evaluate` and from a run, and the threshold that a run stores."""

import json
import shutil

import onnx
import pytest
from tiny import edited, results_of

from giou_rcnn import Predictor
from giou_rcnn.checkpoint.file import read_checkpoint
from giou_rcnn.cli import main

NAME = "<script>alert(1)</script>"


@pytest.fixture
def evaluate(shapes, tmp_path):
    def evaluate(change=lambda found: found[2:], edit=lambda content: None):
        def named(content):
            content["categories"][0]["name"] = NAME
            edit(content)

        labels = edited(shapes / "val.json", tmp_path / "labels.json", named)
        found = [each | {"score": 0.9} for each in json.loads(labels.read_text())["annotations"]]
        (tmp_path / "found.json").write_text(json.dumps(change(found)))
        files = [
            labels,
            tmp_path / "found.json",
            "--report",
            tmp_path / "r.html",
            "--json",
            tmp_path / "results.json",
        ]
        assert main(["evaluate", *map(str, files)]) == 0
        return (tmp_path / "r.html").read_text()

    return evaluate


def test_the_page_says_what_the_figures_are_and_keeps_names_as_text(evaluate, tmp_path):
    page = evaluate(lambda found: [*found[2:], found[0] | {"bbox": [0, 0, 3, 3]}])
    diagnosis = results_of(tmp_path)["diagnosis"]
    assert f"It finds {diagnosis['recall']:.0f}% of the objects, and {diagnosis['precision']:.0f}% of" in page
    assert "missed object" in page
    assert page.count("data:image/jpeg") == len(diagnosis["worst_images"]) + 1
    assert "&lt;script&gt;" in page and "<script" not in page
    assert str(tmp_path) not in page


def test_no_detections_masks_alone_and_missing_images_each_get_a_page(evaluate):
    assert "No detection is right" in evaluate(lambda found: [])
    assert "It finds 100%" in evaluate(lambda found: [each | {"bbox": None} for each in found])
    page = evaluate(
        edit=lambda content: [image.update(file_name=f"{image['id']}.png") for image in content["images"]]
    )
    assert "There are no pictures" in page and "What the errors cost" in page


def test_a_file_of_the_users_is_not_overwritten(shapes, train, tmp_path):
    train.output.mkdir()
    (own := train.output / "report.html").write_text("mine")
    (tmp_path / "found.json").write_text("[]")
    assert main(["evaluate", *map(str, [shapes / "val.json", tmp_path / "found.json", "--report", own])]) == 1
    assert train() == 1
    assert own.read_text() == "mine"


def test_a_run_stores_its_threshold_for_every_use(train, tmp_path, capsys):
    assert (
        train(
            **{"SOLVER.MAX_ITER": 80, "SOLVER.STEPS": (70,), "TEST.EVAL_PERIOD": 40, "SOLVER.BASE_LR": 0.002}
        )
        == 0
    )
    threshold = results_of(train.output)["diagnosis"]["best_threshold"]
    assert threshold not in (None, 0.5)
    assert all(part in (train.output / "report.html").read_text() for part in ("Validation", "Training step"))
    assert "diagnosis" not in (train.output / "metrics.json").read_text()
    assert read_checkpoint(train.output / "model_best.pth").min_score is not None

    moved = shutil.copy(train.output / "model_final.pth", tmp_path)
    assert (Predictor(moved).min_score, Predictor(moved, 0.5).min_score) == (threshold, 0.5)
    assert main(["predict", moved, str(train.shapes / "val"), "--output", str(tmp_path / "out")]) == 0
    assert f"above {threshold} (the best F1" in capsys.readouterr().out
    predicted = json.loads((tmp_path / "out/detections.json").read_text())["annotations"]
    scored = json.loads((train.output / "detections.json").read_text())
    assert len(predicted) == sum(each["score"] > threshold for each in scored) > 0
    assert main(["export", moved, "--output", str(tmp_path / "m.onnx")]) == 0
    assert {each.key: each.value for each in onnx.load(tmp_path / "m.onnx").metadata_props}[
        "min_score"
    ] == str(threshold)


def test_a_run_without_validation_has_a_report_and_keeps_a_half(train):
    assert train(**{"DATASETS.TEST": ()}) == 0
    assert "no labelled objects" in (train.output / "report.html").read_text()
    assert Predictor(train.output).min_score == 0.5
