"""What `train` chooses when it is given only labels."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import FASTER, MASK, assert_same_weights, edited, narrow, results_of, words

from giou_rcnn import load_config
from giou_rcnn.checkpoint.run_folder import RunFolder
from giou_rcnn.cli import main
from giou_rcnn.data import read_dataset
from giou_rcnn.data.synthetic import generate_shapes
from giou_rcnn.engine.choices import completed
from giou_rcnn.engine.request import JobRequest
from giou_rcnn.errors import UserError


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def labels(tmp_path):
    return generate_shapes(tmp_path / "data", "all", 40, seed=3, size=64)


@pytest.fixture
def command(backbone):
    def command(*flags, **settings):
        own = {key: value for key, value in narrow(FASTER, backbone).items() if key != "SOLVER.MAX_ITER"}
        return main(["train", *map(str, flags), *words(own | settings)])

    return command


def chosen(*labels, share=None, **settings):
    overrides = {"DATASETS.TRAIN": tuple(map(str, labels)), "MODEL.DEVICE": "cpu"} | settings
    return completed(JobRequest("", overrides, val_share=share)).stated_config()


def sides(cfg):
    return [
        {Path(file).name for file in read_dataset(cfg.DATASETS[role][0]).image_files}
        for role in ("TRAIN", "TEST")
    ]


def first_images(count):
    def edit(content):
        del content["images"][count:]
        ids = {image["id"] for image in content["images"]}
        content["annotations"] = [each for each in content["annotations"] if each["image_id"] in ids]

    return edit


def test_labels_alone_give_a_scored_run_in_a_new_folder(labels, command, capsys):
    assert command("--train", labels, "--epochs", 0.25) == command("--train", labels, "--epochs", 0.25) == 0
    cfg, printed = RunFolder("runs/run_2").read_config(), capsys.readouterr().out
    train, val = sides(cfg)
    assert (len(train | val), cfg.MODEL.MASK_ON, cfg.SOLVER.MAX_ITER) == (40, True, -(-len(train) // 8))
    assert 7 <= len(val) <= 9
    assert all(word in printed for word in ("Model: Mask R-CNN", "Length:", "Folder: runs/run_1"))
    assert_same_weights("runs/run_1/model_final.pth", "runs/run_2/model_final.pth")
    assert (
        main(["evaluate", "runs/run_1/split/val.json", "runs/run_1/detections.json", "--json", "again.json"])
        == 0
    )
    assert json.loads(Path("again.json").read_text())["bbox"] == results_of(Path("runs/run_1"))["bbox"]


def test_a_split_run_resumes_by_its_own_command_and_after_a_move(labels, command, capsys):
    whole, part = ({"SOLVER.MAX_ITER": steps} for steps in (4, 2))
    assert command("--train", labels, OUTPUT_DIR="whole", **whole) == 0
    assert command("--train", labels, "--resume", OUTPUT_DIR="part", **part) == 0
    assert command("--train", labels, "--resume", OUTPUT_DIR="part", **{"SOLVER.MAX_ITER": 3}) == 0
    shutil.move("part", "moved")
    assert main(["train", "--resume", "OUTPUT_DIR", "moved", *words(whole)]) == 0
    assert_same_weights("whole/model_final.pth", "moved/model_final.pth")

    stored, fewer = (
        Path("moved/split/val.json").read_bytes(),
        edited(labels, Path("fewer.json"), first_images(30)),
    )
    assert (
        command("--train", fewer, "--resume", OUTPUT_DIR="moved")
        == command("--train", fewer, OUTPUT_DIR="moved")
        == 1
    )
    assert "not those that this began with" in capsys.readouterr().err
    assert Path("moved/split/val.json").read_bytes() == stored


def test_added_images_leave_the_old_ones_on_their_side(labels):
    growing = edited(labels, Path("growing.json"), first_images(20))
    before = sides(chosen(growing))
    after = sides(chosen(edited(labels, growing, first_images(40))))
    assert before[0] < after[0]
    assert before[1] < after[1]


@pytest.mark.parametrize("val", ["0.2", "other"])
def test_a_continued_model_is_never_scored_on_what_it_trained_on(labels, shapes, command, val):
    first = edited(labels, Path("first.json"), first_images(25))
    flags = "--train", first, "--val", shapes / "val.json" if val == "other" else val
    assert command(*flags, OUTPUT_DIR="old/run", **{"SOLVER.MAX_ITER": 1}) == 0
    trained_on = sides(RunFolder("old/run").read_config())[0]
    moved = shutil.copytree(labels.parent, Path("moved")) / labels.name
    cfg = chosen(moved, share=0.4, **{"MODEL.WEIGHTS": "old/run"})
    assert trained_on <= sides(cfg)[0]
    assert cfg.MODEL.FPN.OUT_CHANNELS == 32


def test_copies_stay_on_one_side_across_sets(labels):
    other = shutil.copytree(labels.parent, Path("other")) / labels.name
    for file in read_dataset(other).image_files:
        Image.open(file).copy().save(file, quality=90)
    train, val = sides(chosen(labels, other))
    assert (len(train | val), train & val) == (40, set())


def test_each_class_of_a_real_set_gets_its_share(real_data):
    cfg = chosen(real_data / "ships/valid")
    train, val = (
        Counter(index for _, index in set(zip(d.image_index, d.class_index, strict=True)))
        for d in map(read_dataset, (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST))
    )
    assert [val[index] / (train + val)[index] for index in range(5)] == pytest.approx([0.2] * 5, abs=0.02)


def test_too_few_images_are_refused_and_leave_no_folder(labels):
    with pytest.raises(UserError, match="too few"):
        chosen(edited(labels, Path("one.json"), first_images(1)))
    assert not Path("runs").exists()


def test_a_data_yaml_trains_and_scores_as_it_lies(real_data, command):
    assert (
        command(
            "--train",
            real_data / "ships/data.yaml",
            "--classes",
            "Cargo=Freight,Tanker=Freight,Cruise",
            **{"SOLVER.MAX_ITER": 1},
        )
        == 0
    )
    assert RunFolder("runs/run_1").read_config().GIOU.CLASS_NAMES == ["Freight", "Cruise"]
    assert (
        main(
            ["train", "--eval-only", "--val", f"{real_data}/ships/data.yaml:test", "OUTPUT_DIR", "runs/run_1"]
        )
        == 0
    )
    assert "AP-Freight" in results_of(Path("runs/run_1/eval_1"))["bbox"]


def test_masks_that_only_repeat_their_boxes_choose_faster_rcnn(labels):
    def as_boxes(content):
        for each in content["annotations"]:
            x, y, width, height = each["bbox"]
            each["segmentation"] = [[x, y, x + width, y, x + width, y + height, x, y + height]]

    assert not chosen(edited(labels, Path("boxes.json"), as_boxes)).MODEL.MASK_ON


def test_small_objects_get_larger_images_unless_a_size_is_named(real_data):
    nuclei, ships = real_data / "nuclei/annotations/instances_train.json", real_data / "ships/test"
    small, large = chosen(nuclei), chosen(ships)
    assert small.INPUT.MIN_SIZE_TEST > load_config(MASK).INPUT.MIN_SIZE_TEST
    assert (large.INPUT.MIN_SIZE_TEST, large.INPUT.RCNN.WINDOW) == (240, 0)
    named = chosen(nuclei, **{"INPUT.MIN_SIZE_TEST": "600"}).INPUT
    assert (named.MIN_SIZE_TRAIN, named.MAX_SIZE_TEST) == ((600,), 1000)


def test_the_schedule_follows_the_length_and_the_rate_the_batch():
    name = "GIoU/finetune/faster_rcnn_R_50_FPN_giou.yaml"
    usual, other = (
        load_config(name),
        load_config(name, ["SOLVER.MAX_ITER", 10000, "SOLVER.IMS_PER_BATCH", 16]),
    )
    ratios = [other.SOLVER[key] / usual.SOLVER[key] for key in ("WARMUP_ITERS", "BASE_LR")]
    np.testing.assert_allclose([*ratios, other.TEST.EVAL_PERIOD / usual.TEST.EVAL_PERIOD], 2)
    assert load_config(name, ["GIOU.OPTIMIZER", "sgd"]).SOLVER.BASE_LR == 0.005
    assert load_config(name, ["SOLVER.STEPS", "(9,)"]).SOLVER.LR_SCHEDULER_NAME == "WarmupMultiStepLR"
    rates = [load_config(name, ["SOLVER.BASE_LR", rate]) for rate in (0.01, 0.001)]
    assert [(cfg.GIOU.OPTIMIZER, cfg.SOLVER.WEIGHT_DECAY) for cfg in rates] == [
        ("sgd", 1e-4),
        ("adamw", 0.05),
    ]


@pytest.mark.parametrize("flags", [("--val", "1.5"), ("--epochs", "0"), ("--val", "0.2", "--eval-only")])
def test_senseless_flags_are_refused(labels, command, flags):
    assert command("--train", labels, *flags) == 1


def test_what_earlier_runs_trained_on_is_known_through_a_chain_and_a_new_export(
    labels, shapes, command, capsys
):
    one = {"SOLVER.MAX_ITER": 1}
    assert command("--train", labels, OUTPUT_DIR="a/first", **one) == 0
    further = {"MODEL.WEIGHTS": "a/first/model_final.pth", "OUTPUT_DIR": "b/second"} | one
    assert command("--train", shapes / "train.json", "--val", labels, **further) == 1
    assert "the weights' training data" in capsys.readouterr().err
    assert command("--train", shapes / "train.json", "--val", shapes / "val.json", **further) == 0
    exported = shutil.copytree(labels.parent, Path("exported")) / labels.name
    for file in read_dataset(exported).image_files:
        Image.open(file).copy().save(file, quality=90, compress_level=1)
    assert sides(chosen(exported, **{"MODEL.WEIGHTS": "b/second"})) == sides(
        RunFolder("a/first").read_config()
    )


def test_a_runs_split_holds_its_choice_of_classes_once(labels, command, capsys):
    first, second, third = read_dataset(labels).class_names
    flags = "--train", labels, "--classes", f"{first}={second},{second}={first},{third}="
    assert command(*flags, **{"SOLVER.MAX_ITER": 1}) == 0
    assert [second, first] == RunFolder("runs/run_1").read_config().GIOU.CLASS_NAMES
    assert main(["evaluate", "runs/run_1/split/val.json", "runs/run_1/detections.json"]) == 0
    assert main(["train", "--eval-only", "--classes", first, "OUTPUT_DIR", "runs/run_1"]) == 1
    assert "cannot change now" in capsys.readouterr().err


def test_a_refused_job_leaves_no_numbered_folder(labels, command):
    assert command("--train", labels, "--val", labels) == 1
    assert not any(Path("runs").iterdir())
