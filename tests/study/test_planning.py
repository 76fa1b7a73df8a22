import json
import shlex
import shutil

import pytest
import torch
from tiny import FASTER, NARROW

from giou_rcnn.config import shipped
from giou_rcnn.data.synthetic import generate_shapes
from giou_rcnn.errors import UserError
from giou_rcnn.families import RCNN
from giou_rcnn.study.arms import choose_arms
from giou_rcnn.study.runner import divide_machine

BETA = "MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA"


def test_words_become_losses_with_their_weights():
    assert [
        (arm.folder, arm.overrides) for arm in choose_arms(["l1", "smooth_l1", "giou", "iou:2.50"], RCNN)
    ] == [
        ("l1", {RCNN.box_loss.key: "smooth_l1", BETA: 0, RCNN.box_loss.weight_key: 1}),
        ("smooth_l1", {RCNN.box_loss.key: "smooth_l1", BETA: 1, RCNN.box_loss.weight_key: 1}),
        ("giou", {RCNN.box_loss.key: "giou", RCNN.box_loss.weight_key: 10}),
        ("iou_x2.5", {RCNN.box_loss.key: "iou", RCNN.box_loss.weight_key: 2.5}),
    ]


@pytest.mark.parametrize(
    "flags, settings, message",
    [
        ("--losses l1 gio", {}, "Unknown loss 'gio'"),
        ("--losses l1 giou:", {}, "must be a number"),
        ("--losses l1 giou:-1", {}, "must be a number"),
        ("--losses l1 giou:nan", {}, "must be a number"),
        ("--losses giou giou:10", {}, "the same loss"),
        ("--losses giou", {}, "at least two"),
        ("--seeds 0", {}, "--seeds must be"),
        ("--jobs 0", {}, "--jobs must be"),
        ("--test nowhere.json", {}, "no such file"),
        ("--test {data}/val.json", {}, "has the images of --val"),
        ("", {"SEED": 4}, "use --seeds"),
        ("", {RCNN.box_loss.weight_key: 4}, "use --losses"),
        ("", {"DATASETS.TEST": ()}, "pass --train and --val"),
        ("", {"MODEL.ROI_HEADS.NAME": "StandardROIHeads"}, "has no iou loss"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(study, capsys, flags, settings, message):
    assert study(flags.format(data=study.data), **settings) == 1
    assert message in capsys.readouterr().err
    assert not study.output.exists()


def test_printed_commands_leave_out_finished_runs_and_keep_text_as_text(study, capsys):
    study.output = study.output.with_name("it's $(here); too")
    study.simulate({"l1": 0.1, "giou:5": 0.1}, seeds=2, leave_out=[("l1", 1), ("giou:5", 1)])
    capsys.readouterr()
    assert study.again("--print-commands") == 0
    folders = [shlex.split(line)[-1] for line in capsys.readouterr().out.splitlines()]
    assert folders == [str(study.output / arm / "seed_1") for arm in ("l1", "giou_x5")]


def test_commands_for_gpus_can_be_printed_without_one(study, capsys):
    assert study("--print-commands --num-gpus 2", **{"MODEL.DEVICE": "cuda"}) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 9 and all("MODEL.DEVICE cuda" in line and "--num-gpus 2" in line for line in lines)


def test_seeds_and_losses_can_be_added_but_settings_and_labels_cannot_change(study, capsys):
    study.simulate({"l1": 0.1, "giou": 0.1}, seeds=1)
    assert study.again("--losses diou --seeds 2 --print-commands") == 0
    assert study("--losses l1 giou --seeds 1 --print-commands", **{"TEST.EVAL_PERIOD": 2}) == 0
    plan = study.saved["plan"]
    assert ([arm["name"] for arm in plan["arms"]], plan["seeds"]) == (["l1", "giou", "diou"], 2)

    assert study(**{"SOLVER.MAX_ITER": 5}) == 1
    assert "SOLVER.MAX_ITER 4 -> 5" in capsys.readouterr().err
    labels = json.loads((study.data / "val.json").read_text())
    labels["annotations"].pop()
    (study.data / "val.json").write_text(json.dumps(labels))
    assert study() == 1 and "other val labels" in capsys.readouterr().err
    assert study.again("--report-only") == 1 and "have changed" in capsys.readouterr().err
    assert study.saved["plan"] == plan


def test_a_mistake_can_be_put_right_until_a_run_has_started(study):
    assert study("--print-commands") == 0
    assert study("--print-commands", **{"SOLVER.MAX_ITER": 5}) == 0
    assert study.saved["plan"]["settings"]["SOLVER.MAX_ITER"] == 5


def test_a_run_of_other_settings_is_not_collected(study, train, capsys):
    assert study("--print-commands") == 0
    assert train(output=study.output / "giou/seed_0", SEED=7) == 0
    assert study.again("--report-only") == 1
    assert "settings: SEED 0 -> 7. Move it" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content, message",
    [('{"format_version": 2}', "format version 2"), ('{"format_version": 1}', "damaged"), ("{", "damaged")],
)
def test_an_unreadable_study_file_is_named(study, capsys, content, message):
    study.output.mkdir()
    (study.output / "study.json").write_text(content)
    assert study() == 1 and message in capsys.readouterr().err


def test_runs_spread_over_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,6,7")

    def gpus(jobs, each):
        return [slot["CUDA_VISIBLE_DEVICES"] for slot in divide_machine("cuda", jobs, each)]

    assert gpus(None, 1) == ["2", "3", "6", "7"]
    assert gpus(None, 3) == ["2,3,6"]
    assert gpus(3, 2) == ["2,3", "6,7", "2,3"]
    with pytest.raises(UserError, match="has 4"):
        gpus(None, 8)


def test_jobs_on_a_cpu_divide_its_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    assert divide_machine("cpu", None, 1) == [{}]
    assert divide_machine("cpu", 3, 1) == [{"OMP_NUM_THREADS": "2"}] * 3


def test_what_no_run_has_acted_on_can_be_taken_back(study, capsys):
    study.simulate({"l1": 0.1, "giou": 0.1}, seeds=2)
    assert study.again("--report-only") == 0
    saved = study.saved
    assert study.again("--report-only --seeds 30") == 1 and "cannot add" in capsys.readouterr().err
    assert study.again("--print-commands") == 0 and study.saved == saved
    assert study.again("--print-commands --seeds 30") == 0 and study.saved["plan"]["seeds"] == 30
    assert study.again("--print-commands --seeds 1") == 0 and study.saved["plan"]["seeds"] == 2
    assert study.again("--print-commands GIOU.ACCUMULATION_STEPS 2") == 0
    for seed in (3, 4):
        test = generate_shapes(study.data, f"test{seed}", 4, seed=seed, size=64)
        assert study.again(f"--print-commands --test {test}") == 0
        assert study.saved["plan"]["scored_on"]["test"] == str(test)


def test_a_test_set_that_was_trained_on_is_refused(study, capsys):
    assert study(f"--print-commands --test {study.data / 'train.json'}") == 1
    assert "train.json has the images of --train" in capsys.readouterr().err


def test_a_study_keeps_its_settings_when_a_release_changes_its_shipped_config(
    study, tmp_path, monkeypatch, capsys
):
    configs = shutil.copytree(shipped.CONFIGS, tmp_path / "configs")
    monkeypatch.setattr(shipped, "CONFIGS", configs)
    study.simulate({"l1": 0.1, "giou": 0.1}, seeds=2, leave_out=[("giou", 1)])
    quick = shipped.find_config(FASTER)
    quick.write_text(quick.read_text().replace("SOLVER:", "SOLVER:\n  MOMENTUM: 0.5"))
    for repeat in study, study.again:
        capsys.readouterr()
        assert repeat("--print-commands") == 0
        assert "SOLVER.MOMENTUM 0.9" in capsys.readouterr().out
    assert study("--print-commands", **{"SOLVER.MOMENTUM": 0.5}) == 1


def test_a_study_refuses_gpus_that_are_not_there(study, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delitem(NARROW, "MODEL.DEVICE")
    assert study("--num-gpus 2") == 1
    assert "asks for GPUs" in capsys.readouterr().err
    assert study("--num-gpus 2 --print-commands") == 0
