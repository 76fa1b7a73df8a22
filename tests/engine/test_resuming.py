import pytest
import torch
from tiny import assert_same_weights, contents, edited

from giou_rcnn.cli import main
from giou_rcnn.config.overrides import apply_settings
from giou_rcnn.engine.history import read_metrics
from giou_rcnn.families import RCNN


def test_resuming_applies_a_changed_rate_and_says_so(train, capsys):
    assert train() == 0
    assert train("--resume", **{"SOLVER.MAX_ITER": 6, "SOLVER.BASE_LR": 0.002}) == 0
    assert "SOLVER.BASE_LR 0.0003 -> 0.002" in capsys.readouterr().out
    rates = [row["lr"] for row in read_metrics(train.output / "metrics.json") if "lr" in row]
    assert rates[-1] == pytest.approx(0.0002)


def test_resuming_refuses_another_experiment(train, tmp_path, capsys):
    assert train() == 0
    before = contents(train.output)
    fewer = edited(train.shapes / "train.json", tmp_path / "fewer.json", lambda c: c["annotations"].pop())
    other_mask = edited(
        train.shapes / "train.json",
        tmp_path / "mask.json",
        lambda c: c["annotations"][0]["segmentation"][0].reverse(),
    )
    for change, message in [
        ({RCNN.box_loss.key: "iou"}, "giou -> iou"),
        ({"SEED": 5}, "SEED 1 -> 5"),
        ({"SOLVER.IMS_PER_BATCH": 4}, "IMS_PER_BATCH"),
        ({"train": fewer}, "labels are not those"),
        ({"train": other_mask}, "labels are not those"),
        ({"INPUT.FORMAT": "BGR"}, "RGB -> BGR"),
        ({"SOLVER.MAX_ITER": 2}, "past SOLVER.MAX_ITER"),
    ]:
        assert train("--resume", **change) == 1
        assert message in capsys.readouterr().err
    assert contents(train.output) == before


def test_a_finished_run_keeps_its_record(train, capsys):
    assert train() == 0
    before = contents(train.output)
    assert train("--resume", **{"SOLVER.BASE_LR": 0.001, "MODEL.WEIGHTS": "moved.pth"}) == 0
    assert "ignored: SOLVER.BASE_LR" in capsys.readouterr().out
    for name in ("config.yaml", "model_final.pth", "results.json", "metrics.json"):
        assert (train.output / name).read_bytes() == before[name]


def test_a_run_without_a_checkpoint_can_be_corrected(train, capsys):
    assert train(**{"INPUT.CROP.ENABLED": True, "INPUT.CROP.SIZE": [512, 512]}) == 1
    assert "Cannot take the first step" in capsys.readouterr().err
    assert train("--resume", **{"SOLVER.IMS_PER_BATCH": 1}) == 0


def test_damaged_final_and_best_checkpoints_are_made_again(train, tmp_path):
    settings = {"SOLVER.CHECKPOINT_PERIOD": 2, "TEST.EVAL_PERIOD": 3}
    assert train(**settings) == 0
    (train.output / "model_final.pth").rename(tmp_path / "unbroken.pth")
    for name in ("model_final.pth", "model_best.pth"):
        (train.output / name).write_bytes(b"PK")
    assert train("--resume", **settings) == 0
    assert_same_weights(tmp_path / "unbroken.pth", train.output / "model_final.pth")
    assert (train.output / "earlier_end_1/results.json").exists()


def test_a_chosen_detection_limit_survives_a_bare_resume(train, real_data):
    settings = {"TEST.DETECTIONS_PER_IMAGE": 120, "SOLVER.MAX_ITER": 1, "DATASETS.TEST": ()}
    assert train(train=real_data / "nuclei/annotations/instances_train.json", **settings) == 0
    assert main(["train", "--resume", "OUTPUT_DIR", str(train.output), "SOLVER.MAX_ITER", "2"]) == 0


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.NAdam])
def test_any_optimiser_resumes_exactly(train, tmp_path, monkeypatch, kind):
    def build(cfg, model):
        return kind([each for each in model.parameters() if each.requires_grad], lr=1e-3)

    monkeypatch.setattr("giou_rcnn.engine.trainer.build_optimizer", build)
    assert train(**{"SOLVER.CHECKPOINT_PERIOD": 2}) == 0
    (train.output / "model_final.pth").rename(tmp_path / "unbroken.pth")
    assert train("--resume", **{"SOLVER.CHECKPOINT_PERIOD": 2}) == 0
    assert_same_weights(tmp_path / "unbroken.pth", train.output / "model_final.pth")


def test_the_resolved_config_is_frozen(train, monkeypatch):
    monkeypatch.setattr(
        "giou_rcnn.engine.job.make_model", lambda cfg, *_, **__: apply_settings(cfg, {"SEED": 2})
    )
    with pytest.raises(AttributeError, match="immutable"):
        train()
