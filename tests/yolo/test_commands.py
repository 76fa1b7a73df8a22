"""The commands that serve R-CNN, on a narrow YOLOv3."""

import json

import numpy as np
import pytest
from tiny import FASTER, NARROW_YOLO, YOLO, assert_same_weights, results_of, words

from giou_rcnn import Predictor
from giou_rcnn.cli import main
from giou_rcnn.data.images import read_image
from giou_rcnn.families import RCNN
from giou_rcnn.families import YOLO as FAMILY


@pytest.fixture(scope="module")
def overfitted(shapes, tmp_path_factory):
    output = tmp_path_factory.mktemp("yolo")
    schedule = {
        "SOLVER.MAX_ITER": 150,
        "SOLVER.STEPS": (120,),
        "SOLVER.IMS_PER_BATCH": 6,
        "SOLVER.BASE_LR": 0.003,
    }
    plain = {
        "INPUT.MIN_SIZE_TRAIN": (64,),
        "INPUT.RANDOM_FLIP": "none",
        "INPUT.YOLO.JITTER": 0,
        "INPUT.YOLO.HUE": 0,
    }
    data = ["--train", str(shapes / "val.json"), "--val", str(shapes / "val.json")]
    settings = NARROW_YOLO | schedule | plain | {"OUTPUT_DIR": output}
    assert main(["train", "--allow-leaks", "--config-file", YOLO, *data, *words(settings)]) == 0
    return output


def test_it_learns_from_scratch(overfitted):
    assert results_of(overfitted)["bbox"]["AP50"] > 80


def test_predictions_are_the_evaluations(overfitted, shapes, tmp_path):
    options = ["--output", str(tmp_path / "out"), "--min-score", "0.5"]
    assert main(["predict", str(overfitted), str(shapes / "val"), *options]) == 0
    predicted = json.loads((tmp_path / "out/detections.json").read_text())["annotations"]
    scored = [
        found for found in json.loads((overfitted / "detections.json").read_text()) if found["score"] > 0.5
    ]
    assert scored
    np.testing.assert_allclose(*(sorted(d["bbox"] for d in each) for each in (predicted, scored)), atol=0.05)


def test_letterboxing_is_undone_in_either_direction(overfitted, shapes):
    predictor, square = Predictor(overfitted, 0.1), read_image(next((shapes / "val").iterdir())).copy()
    for axes, shift in ((0, 1, 2), [0, 4, 0, 4]), ((1, 0, 2), [4, 0, 4, 0]):
        framed = square.copy().transpose(axes)
        framed[:4] = framed[-4:] = 128
        whole, cut = (predictor(image.transpose(axes)).boxes[0] for image in (framed, framed[4:-4]))
        np.testing.assert_allclose(cut, (whole - shift).clip(0, 64 - 2 * np.array(shift)), atol=0.5)


def test_export_passes_its_check(overfitted, tmp_path, capsys):
    assert main(["export", str(overfitted), "--output", str(tmp_path / "model.onnx")]) == 0
    assert "detections match" in capsys.readouterr().out


def test_resume_is_exact_with_batch_norm_and_periodic_evaluation(train, tmp_path):
    settings = {"config": YOLO, "SOLVER.CHECKPOINT_PERIOD": 1}
    assert train(output=tmp_path / "whole", **settings) == 0
    assert train(**settings, **{"TEST.EVAL_PERIOD": 1, "DATALOADER.NUM_WORKERS": 2}) == 0
    for name in "model_final.pth", "model_0000002.pth", "results.json":
        (train.output / name).unlink()
    assert train("--resume", **settings) == 0
    assert_same_weights(train.output / "model_final.pth", tmp_path / "whole/model_final.pth")


def test_two_processes_score_the_statistics_that_are_saved(train):
    settings = {"config": YOLO, FAMILY.min_score: 0, "SOLVER.IMS_PER_BATCH": 4}
    process = train.start("--num-gpus", 2, **settings)
    assert process.communicate(timeout=200) and process.returncode == 0
    assert train("--eval-only", **settings) == 0
    scores = [
        sorted(found["score"] for found in json.loads((folder / "detections.json").read_text()))
        for folder in (train.output, train.output / "eval_1")
    ]
    assert scores[0]
    np.testing.assert_allclose(*scores, rtol=1e-5)


def test_a_study_compares_the_papers_losses(shapes, tmp_path, capsys):
    settings = {key: value for key, value in NARROW_YOLO.items() if key != "SEED"}
    data = ["--train", shapes / "train.json", "--val", shapes / "val.json", "--output", tmp_path]
    command = ["study", "--config-file", YOLO, "--seeds", "1", *map(str, data), *words(settings)]
    assert main([*command, "--losses", "l1", "giou"]) == 1
    assert "YOLOv3 takes ciou, diou, giou, iou, mse" in capsys.readouterr().err
    assert main(command) == 0
    first_rows = [
        json.loads((tmp_path / loss / "seed_0/metrics.json").read_text().splitlines()[0])
        for loss in ("mse", "iou", "giou")
    ]
    assert len({row["loss_box_reg"] for row in first_rows}) == 3
    assert "YOLOv3 on" in (tmp_path / "report.html").read_text()
    for split in ["GIOU.ACCUMULATION_STEPS", "2"], ["--num-gpus", "2"]:  # batch norm would see other images
        assert main(["study", "--losses", "diou", "--output", str(tmp_path), *split]) == 1
        assert f"{split[0]} 1 -> 2" in capsys.readouterr().err


def test_fine_tuning_names_the_anchors_that_the_weights_had(overfitted, train, capsys):
    anchors = [[size, size] for size in range(5, 50, 5)]
    assert (
        train("--allow-leaks", config=YOLO, **{"MODEL.WEIGHTS": overfitted, "MODEL.YOLO.ANCHORS": anchors})
        == 0
    )
    assert "MODEL.YOLO.ANCHORS '[[10, 13]" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (YOLO, {RCNN.box_loss.key: "iou"}, f"Did you mean {FAMILY.box_loss.key}"),
        (FASTER, {FAMILY.box_loss.key: "iou"}, "is a setting of YOLOv3"),
        (YOLO, {RCNN.box_loss.key: "smooth_l1"}, "is a setting of R-CNN"),  # though it is the default
        (YOLO, {"MODEL.RESNETS.DEPTH": 101}, "not read by this model's backbone"),
        (YOLO, {"MODEL.YOLO.NMS_THRESH_TEST": 45}, "from 0 to 1"),
        (YOLO, {"MODEL.YOLO.ANCHORS": [[n / 10] * 2 for n in range(1, 10)]}, "in pixels"),
        (YOLO, {"MODEL.YOLO.ANCHORS": [[n] * 2 for n in range(90, 0, -10)]}, "from the smallest"),
        (YOLO, {"INPUT.MIN_SIZE_TRAIN": ()}, "at least one"),
        (YOLO, {"MODEL.BACKBONE.FREEZE_AT": 2}, "Set MODEL.BACKBONE.FREEZE_AT 0"),
        (YOLO, {"MODEL.WEIGHTS": "darknet53.conv.74"}, "trains from scratch"),
        (YOLO, {"MODEL.MASK_ON": True}, "is a setting of R-CNN"),
        (YOLO, {FAMILY.box_loss.key: "smooth_l1"}, "mse, iou, giou"),
        (YOLO, {"INPUT.MIN_SIZE_TEST": 32}, "MIN_SIZE_TEST and MAX_SIZE_TEST"),
        (YOLO, {"INPUT.MIN_SIZE_TRAIN": (100,)}, "multiples of 32"),
        (YOLO, {"MODEL.YOLO.ANCHORS": [[1, 2]]}, "nine"),
        (YOLO, {"INPUT.YOLO.JITTER": 1}, "JITTER"),
        (YOLO, {"SOLVER.BASE_LR": 1e6}, "diverged"),
    ],
)
def test_mistakes_are_named(train, capsys, config, settings, message):
    assert train(config=config, **settings) != 0
    assert message in capsys.readouterr().err
