import functools
import json

import pytest
import torch
from tiny import MASK, assert_same_weights, contents, edited, narrow_config, results_of, weights_of

from giou_rcnn import Predictor
from giou_rcnn.checkpoint.file import read_checkpoint
from giou_rcnn.cli import main
from giou_rcnn.engine.history import read_metrics
from giou_rcnn.errors import UserError
from giou_rcnn.speed.precision import compute_dtype

SCORED = {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0, "SOLVER.MAX_ITER": 12, "SOLVER.STEPS": ()}


def renumber_classes(content):
    for record, key in [(c, "id") for c in content["categories"]] + [
        (a, "category_id") for a in content["annotations"]
    ]:
        record[key] = 3 - record[key]


def test_a_run_leaves_its_files_and_a_short_clean_log(train):
    process = train.start(config=MASK, **SCORED)
    printed = process.communicate()[0]
    assert process.returncode == 0, printed
    assert len(printed.splitlines()) < 40
    assert "Traceback" not in printed
    assert "warning" not in printed.lower()
    assert "giou, weight 10" in printed
    assert {"config.yaml", "metrics.json", "model_final.pth", "detections.json"} <= contents(
        train.output
    ).keys()
    assert any(train.output.glob("events.out.tfevents*"))
    assert "BBOX_REG_LOSS_TYPE: giou" in (train.output / "log.txt").read_text()
    assert {"bbox", "bbox_giou", "segm"} <= results_of(train.output).keys()
    assert 0 < read_metrics(train.output / "metrics.json")[0]["fast_rcnn/fg_iou"] < 1


def test_the_learning_rates_and_updates_are_stocks(train, tmp_path):
    from detectron2.engine import SimpleTrainer
    from detectron2.solver import build_lr_scheduler, build_optimizer
    from detectron2.utils.events import EventStorage

    from giou_rcnn.checkpoint.weights import make_model
    from giou_rcnn.data import read_dataset
    from giou_rcnn.loading.batches import MODEL, TrainingBatches, derive_seed

    assert train(**{"GIOU.ACCELERATE": False, "GIOU.OPTIMIZER": "sgd"}) == 0
    cfg = read_checkpoint(train.output / "model_final.pth").config
    torch.manual_seed(cfg.SEED)
    model = make_model(cfg, read_checkpoint(train.backbone), fine_tune=True)
    batches = TrainingBatches(cfg, [read_dataset(train.shapes / "train.json")])
    optimizer = build_optimizer(cfg, model)
    schedule, stock = (
        build_lr_scheduler(cfg, optimizer),
        SimpleTrainer(model, [batches[i][0] for i in range(4)], optimizer),
    )
    with EventStorage():
        for iteration in range(4):
            torch.manual_seed(derive_seed(cfg.SEED, MODEL, iteration, 0))
            stock.run_step()
            schedule.step()
    torch.testing.assert_close(
        dict(model.state_dict()), weights_of(train.output / "model_final.pth"), rtol=0, atol=1e-7
    )


def test_accumulating_gives_the_whole_batchs_update(train, tmp_path):
    # With every anchor and the same number of RoIs in the loss, no random draw differs between the two.
    settings = {
        "MODEL.ROI_HEADS.JITTERED_PROPOSALS": 0,
        "SOLVER.IMS_PER_BATCH": 16,
        "SOLVER.MAX_ITER": 1,
        "SOLVER.WARMUP_ITERS": 0,
        "GIOU.PRECISION": "fp32",
        "INPUT.MIN_SIZE_TRAIN": (64,),
        "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 4096,
        "MODEL.RPN.POST_NMS_TOPK_TRAIN": 8,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 64,
    }

    def keep_two_objects_an_image(content):
        by_image = [
            [a for a in content["annotations"] if a["image_id"] == image["id"]] for image in content["images"]
        ]
        content["annotations"] = [annotation for objects in by_image for annotation in objects[:2]]

    labels = edited(train.shapes / "train.json", tmp_path / "train.json", keep_two_objects_an_image)
    updates = []
    for passes in (1, 8):
        assert (
            train(
                train=labels, output=tmp_path / str(passes), **settings, **{"GIOU.ACCUMULATION_STEPS": passes}
            )
            == 0
        )
        optimizer = read_checkpoint(tmp_path / str(passes) / "model_final.pth").optimizer
        updates.append(torch.cat([state["exp_avg"].flatten() for state in optimizer.values()]))
    assert (updates[0] - updates[1]).norm() < 1e-4 * updates[0].norm()


def test_a_second_run_leaves_the_first_untouched(train, capsys):
    assert train() == 0
    before = contents(train.output)
    assert train(SEED=2) == 1
    assert "holds a run already" in capsys.readouterr().err
    assert contents(train.output) == before


def test_eval_only_scores_the_runs_trained_weights_in_a_folder_of_its_own(train, tmp_path):
    trained = SCORED | {"MODEL.ANCHOR_GENERATOR.SIZES": [[8], [16], [24], [32], [64]]}
    assert train(**trained) == 0
    before, expected = contents(train.output), results_of(train.output)
    assert expected["bbox"]["AP50"] > 0

    assert train("--eval-only") == 0  # without the anchors that it was trained with
    assert main(["train", "--eval-only", "OUTPUT_DIR", str(train.output)]) == 0
    renumbered = edited(train.shapes / "val.json", tmp_path / "val.json", renumber_classes)
    weights = ["MODEL.WEIGHTS", str(train.output / "model_final.pth")]
    assert (
        main(
            ["train", "--eval-only", "--val", str(renumbered), *weights, "OUTPUT_DIR", str(tmp_path / "new")]
        )
        == 0
    )

    assert contents(train.output) == before
    assert [results_of(f) for f in (train.output / "eval_1", train.output / "eval_2", tmp_path / "new")] == [
        expected
    ] * 3


def test_fine_tuning_matches_classes_by_name(train, tmp_path, capsys):
    assert train() == 0
    first = train.output / "model_final.pth"
    still = {"MODEL.WEIGHTS": first, "SOLVER.BASE_LR": 0}
    renumbered = edited(train.shapes / "train.json", tmp_path / "renumbered.json", renumber_classes)
    assert train(train=renumbered, output=tmp_path / "same", **still) == 0
    assert_same_weights(first, tmp_path / "same/model_final.pth")
    assert read_checkpoint(tmp_path / "same/model_final.pth").config.GIOU.CLASS_NAMES == [
        "circle",
        "triangle",
        "star",
    ]

    capsys.readouterr()
    other = edited(
        train.shapes / "train.json", tmp_path / "other.json", lambda c: c["categories"][0].update(name="ring")
    )
    assert train("--allow-leaks", train=other, val=other, output=tmp_path / "other", **still) == 0
    afresh = "Starting afresh: roi_heads.box_predictor.cls_score, roi_heads.box_predictor.bbox_pred\n"
    assert afresh in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"val": "missing.json"}, "missing.json"),
        ({"val": "coco_2017_val"}, "DETECTRON2_DATASETS"),
        ({"GIOU.ACCUMULATION_STEPS": 3}, "cannot be split evenly"),
        ({"GIOU.PRECISION": "half"}, "fp16"),
        ({"TEST.AUG.ENABLED": True}, "not supported"),
        ({"MODEL.RPN.BBOX_REG_LOSS_TYPE": "iou"}, "not supported"),
        ({"MODEL.ROI_BOX_HEAD.POOLER_TYPE": "Align"}, "Unknown pooler type"),
        ({"SOLVER.MOMENTUM": -1}, "momentum"),
        ({"INPUT.MAX_SIZE_TEST": 0}, "1 or more"),
        ({"SOLVER.MAX_ITER": 0}, "1 or more"),
        ({"MODEL.DEVICE": "cuda:99"}, "cannot be used"),
        ({"MODEL.ROI_HEADS.NAME": "GiouHeads"}, "GiouHeads"),
    ],
)
def test_mistakes_stop_the_run_before_its_first_step(train, capsys, settings, message):
    assert train(**settings) == 1
    assert message in capsys.readouterr().err
    assert not (train.output / "config.yaml").exists()


def test_mask_training_needs_masks_and_counts_objects_without(train, tmp_path, capsys):
    def strip(count):
        return lambda content: [a.update(segmentation=[[]]) for a in content["annotations"][:count]]

    assert (
        train(config=MASK, train=edited(train.shapes / "train.json", tmp_path / "none.json", strip(None)))
        == 1
    )
    assert "has no masks" in capsys.readouterr().err
    assert (
        train(config=MASK, train=edited(train.shapes / "train.json", tmp_path / "some.json", strip(2))) == 0
    )
    assert "2 objects without a mask" in capsys.readouterr().out


def test_crowded_rle_data_sets_the_mask_format_and_the_detection_limit(train, real_data):
    labels = real_data / "nuclei/annotations/instances_train.json"
    assert train(config=MASK, train=labels, **{"SOLVER.MAX_ITER": 1, "DATASETS.TEST": ()}) == 0
    cfg = read_checkpoint(train.output / "model_final.pth").config
    assert cfg.INPUT.MASK_FORMAT == "bitmask"
    assert cfg.MODEL.RPN.POST_NMS_TOPK_TEST > cfg.TEST.DETECTIONS_PER_IMAGE >= 198


def test_a_data_set_registered_in_python_trains(train):
    from detectron2.data import DatasetCatalog, MetadataCatalog
    from detectron2.data.datasets import load_coco_json

    DatasetCatalog.register(
        "own", lambda: load_coco_json(str(train.shapes / "val.json"), str(train.shapes), "own")
    )
    try:
        assert train("--allow-leaks", train="own", val="own") == 0
    finally:
        DatasetCatalog.remove("own")
        MetadataCatalog.remove("own")
    assert "AP-star" in results_of(train.output)["bbox"]


@pytest.mark.parametrize("accelerate", [True, False])
def test_divergence_is_reported_and_never_saved(device, train, capsys, accelerate):
    settings = {"GIOU.ACCELERATE": accelerate, "SOLVER.CHECKPOINT_PERIOD": 1}
    assert train(**settings) == 0
    good = weights_of(train.output / "model_final.pth")
    assert (
        train(
            "--resume", **settings, **{"SOLVER.BASE_LR": 1e9, "GIOU.OPTIMIZER": "adamw", "SOLVER.MAX_ITER": 9}
        )
        == 3
    )
    message = capsys.readouterr().err
    assert "diverged at iteration 4" in message
    assert str(train.shapes / "train") in message
    assert "SOLVER.BASE_LR" in message
    latest = max(train.output.glob("model_*.pth"))
    assert latest.name == "model_0000003.pth"
    torch.testing.assert_close(weights_of(latest), good, rtol=0, atol=0)
    assert not (train.output / "results.json").exists()


def test_periodic_evaluation_logs_the_loss_and_keeps_the_best_across_resumes(train):
    settings = SCORED | {"TEST.EVAL_PERIOD": 4}
    assert train(**settings) == 0
    rows = [row for row in read_metrics(train.output / "metrics.json") if "bbox/AP" in row]
    assert [row["iteration"] for row in rows] == [3, 7, 11]
    assert rows[0]["validation/total_loss"] > rows[-1]["validation/total_loss"] > 0
    best, best_row = (
        read_checkpoint(train.output / "model_best.pth"),
        max(rows, key=lambda row: row["bbox/AP"]),
    )
    assert (best.score, best.steps) == (best_row["bbox/AP"], best_row["iteration"] + 1)

    content = torch.load(best.source)
    content["giou_rcnn"]["score"] = 99.0
    torch.save(content, best.source)
    assert train("--resume", **settings | {"SOLVER.MAX_ITER": 16}) == 0
    assert read_checkpoint(best.source).score == 99


def test_val_labels_are_never_paired_with_training_pictures(train, tmp_path, capsys):
    labels = json.loads((train.shapes / "val.json").read_text())
    for image in labels["images"]:
        image["file_name"] = image["file_name"].removeprefix("val/")  # as the training images are named
    (tmp_path / "val.json").write_text(json.dumps(labels))
    images = ["--images", train.shapes / "train"]
    assert train(*images, val=tmp_path / "val.json") == 1
    assert "--val-images" in capsys.readouterr().err
    assert train(*images, "--val-images", train.shapes / "val", val=tmp_path / "val.json") == 0

    other = ["--val", str(train.shapes / "train.json")]
    assert main(["train", "--eval-only", "--allow-leaks", *other, "OUTPUT_DIR", str(train.output)]) == 0
    assert f"images from {train.shapes / 'train'}\n" in capsys.readouterr().out.split("Saved in")[1]
    assert train(val=train.shapes / "train.json", output=tmp_path / "flattered") == 1
    assert "--allow-leaks" in capsys.readouterr().err


def test_eval_only_scores_named_weights_that_the_run_began_from(train, tmp_path):
    assert train(**SCORED) == 0
    first = train.output / "model_final.pth"
    assert train(output=tmp_path / "second", **SCORED, **{"MODEL.WEIGHTS": first}) == 0
    assert (
        main(["train", "--eval-only", "OUTPUT_DIR", str(tmp_path / "second"), "MODEL.WEIGHTS", str(first)])
        == 0
    )
    assert (
        results_of(tmp_path / "second/eval_1") == results_of(train.output) != results_of(tmp_path / "second")
    )


def test_stocks_modules_never_get_bf16_boxes(monkeypatch):
    monkeypatch.setattr("giou_rcnn.speed.precision.has_native_bf16", lambda device: True)
    assert compute_dtype(narrow_config(**{"GIOU.PRECISION": "auto"})) == torch.bfloat16
    plain = {"GIOU.ACCELERATE": False}
    assert compute_dtype(narrow_config(**plain, **{"GIOU.PRECISION": "auto"})) == torch.float32
    with pytest.raises(UserError, match="ACCELERATE"):
        compute_dtype(narrow_config(**plain, **{"GIOU.PRECISION": "bf16"}))


def test_a_run_that_trains_in_bf16_is_scored_and_predicts_in_fp32(train, tmp_path, monkeypatch):
    monkeypatch.setattr("giou_rcnn.speed.precision.has_native_bf16", lambda device: True)
    assert train(**{"GIOU.PRECISION": "auto"}) == 0
    assert "bfloat16" in (train.output / "log.txt").read_text()
    found, image = {}, next((train.shapes / "val").iterdir())
    for precision in "fp32", "bf16":
        chosen = ["GIOU.PRECISION", precision]
        again = ["MODEL.WEIGHTS", str(train.output), "OUTPUT_DIR", str(tmp_path / precision)]
        assert main(["train", "--eval-only", *again, *chosen]) == 0
        found[precision] = (
            (tmp_path / precision / "detections.json").read_text(),
            Predictor(train.output, 0, chosen)(image).scores.tolist(),
        )
    by_default = (
        (train.output / "detections.json").read_text(),
        Predictor(train.output, 0)(image).scores.tolist(),
    )
    assert by_default == found["fp32"]
    assert all(default != reduced for default, reduced in zip(by_default, found["bf16"], strict=True))


def test_the_compiled_backbone_makes_the_same_updates(train, tmp_path, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # Inductor would take minutes

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True))
    settings = {"SOLVER.MAX_ITER": 2, "INPUT.MIN_SIZE_TRAIN": (64,)}
    assert train(output=tmp_path / "plain", **settings) == 0
    assert not graphs
    assert train(**settings, **{"GIOU.COMPILE": True}) == 0
    assert len(graphs) == 1
    assert_same_weights(tmp_path / "plain/model_final.pth", train.output / "model_final.pth", atol=1e-6)
