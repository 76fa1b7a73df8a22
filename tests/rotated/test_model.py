"""Rotated R-CNN's parts, and the commands on a narrow one."""

import json

import numpy as np
import pytest
import torch
from rotated.geometry import iou, polygon_of
from tiny import ROTATED, Launcher, assert_same_weights, narrow, narrow_config, results_of, words

from giou_rcnn import Predictor
from giou_rcnn.cli import main
from giou_rcnn.data import read_dataset
from giou_rcnn.data.masks import decode_mask
from giou_rcnn.engine.choices import completed
from giou_rcnn.engine.request import JobRequest
from giou_rcnn.loading.batches import TrainingBatches
from giou_rcnn.modeling.rotated.boxes import upright_around
from giou_rcnn.modeling.rotated.coding import RotatedCoding
from giou_rcnn.modeling.rotated.nms import rotated_nms


def random_boxes(count, spread=100):
    bounds = [0, 0, 10, 10, -180], [spread, spread, 60, 40, 180]
    return torch.from_numpy(np.random.default_rng(count).uniform(*bounds, (count, 5)))


def test_deltas_lead_back_to_the_box_however_it_is_written():
    coding, boxes = RotatedCoding((10, 10, 5, 5)), random_boxes(50)
    proposals = upright_around(boxes) + torch.tensor([-3, 2, 4, 1])
    deltas = coding.get_deltas(proposals, boxes)
    swapped = boxes[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, 90])
    torch.testing.assert_close(coding.get_deltas(proposals, swapped), deltas)
    for box, again in zip(boxes, coding.apply_deltas(deltas, proposals), strict=True):
        assert polygon_of(box).hausdorff_distance(polygon_of(again)) < 1e-9
    torch.testing.assert_close(upright_around(coding.apply_deltas(0 * deltas, proposals)), proposals)


@pytest.mark.parametrize(("count", "threshold"), [(0, 0.5), (1, 0.5), (120, 0.1), (120, 0.5)])
def test_nms_is_greedy_by_shapelys_iou(count, threshold):
    boxes, classes, kept = random_boxes(count, 60), torch.arange(count) % 2, []
    shapes = list(map(polygon_of, boxes))
    for row in range(count):
        if all(classes[row] != classes[k] or iou(shapes[row], shapes[k]) <= threshold for k in kept):
            kept.append(row)
    assert len(kept) < max(count, 2)
    assert rotated_nms(boxes, classes, threshold).tolist() == kept


@pytest.mark.parametrize("flip", ["horizontal", "vertical"])
def test_targets_stay_on_their_objects_through_flips_and_turns(bars, flip):
    settings = {"INPUT.RANDOM_FLIP": flip, "INPUT.ROTATED.QUARTER_TURNS": True}
    cfg = narrow_config(ROTATED, **settings, **{"INPUT.MIN_SIZE_TRAIN": (128,), "INPUT.MAX_SIZE_TRAIN": 200})
    batches, shapes = TrainingBatches(cfg, [read_dataset(bars / "train")]), set()
    for sample in (each for step in range(12) for each in batches[step][0]):
        white, target = sample["image"][0].numpy() > 127, polygon_of(sample["instances"].gt_rotated_boxes[0])
        inside = decode_mask([np.ravel(target.exterior.coords).tolist()], *white.shape)
        assert (white & inside).sum() > 0.93 * (white | inside).sum()
        np.testing.assert_allclose(sample["instances"].gt_boxes.tensor[0], target.bounds, atol=0.01)
        shapes.add(white.shape)
    assert shapes == {(128, 160), (160, 128)}


def launch(bars, backbone, output, *flags, **settings):
    data = {"train": bars / "train", "val": bars / "val", "config": ROTATED}
    return Launcher(bars, backbone, output)("--allow-leaks", *flags, **data | settings)


@pytest.fixture(scope="module")
def learnt(bars, backbone, tmp_path_factory):
    settings = {"SOLVER.MAX_ITER": 250, "SOLVER.STEPS": (200,), "SOLVER.BASE_LR": 0.002}
    settings |= {"MODEL.ROI_BOX_HEAD.FC_DIM": 128, "MODEL.ROI_HEADS.POSITIVE_FRACTION": 0.5}
    output = tmp_path_factory.mktemp("rotated")
    assert launch(bars, backbone, output, **settings) == 0
    return output


def test_it_learns_the_angles_and_writes_task_1_files(learnt, bars, tmp_path):
    results = results_of(learnt)
    assert results["rbox"]["AP50"] > 70
    assert main(["evaluate", *map(str, [bars / "val", learnt / "task1", "--json", tmp_path / "s.json"])]) == 0
    assert json.loads((tmp_path / "s.json").read_text())["rbox"] == pytest.approx(results["rbox"])


def test_predictions_are_the_evaluations_and_become_labels(learnt, bars, tmp_path):
    options = ["--output", str(tmp_path), "--format", "dota", "--min-score", "0.3"]
    assert main(["predict", str(learnt), str(bars / "val/images"), *options]) == 0
    scored = [
        each["rbox"] for each in json.loads((learnt / "detections.json").read_text()) if each["score"] > 0.3
    ]
    labelled = read_dataset(tmp_path / "dota").rotated_boxes.tolist()
    assert scored
    for own, again in zip(sorted(scored), sorted(labelled), strict=True):
        assert iou(polygon_of(own), polygon_of(again)) > 0.99


def test_boxes_are_drawn_turned(learnt, bars):
    prediction = Predictor(learnt, 0.3)(bars / "val/images/val0.png")
    changed = (np.asarray(prediction.draw()) != prediction.image).any(axis=2)
    for x, y in polygon_of(prediction.rotated_boxes[0]).exterior.segmentize(3).coords:
        assert changed[int(y) - 1 : int(y) + 2, int(x) - 1 : int(x) + 2].any()


def test_resuming_is_exact_and_two_processes_train(bars, backbone, tmp_path):
    settings = {"SOLVER.CHECKPOINT_PERIOD": 2, "INPUT.ROTATED.QUARTER_TURNS": True}
    assert launch(bars, backbone, tmp_path / "a", **settings) == 0
    (tmp_path / "a/model_final.pth").rename(tmp_path / "whole.pth")
    assert launch(bars, backbone, tmp_path / "a", "--resume", **settings) == 0
    assert_same_weights(tmp_path / "a/model_final.pth", tmp_path / "whole.pth")
    assert launch(bars, backbone, tmp_path / "b", "--num-gpus", 2) == 0
    assert "rbox_giou" in results_of(tmp_path / "b")


def test_a_study_rests_on_rotated_ap(bars, backbone, tmp_path, capsys):
    settings = narrow(ROTATED, backbone)
    del settings["SEED"]
    flags = ["--config-file", ROTATED, "--train", bars / "train", "--val", bars / "val", "--allow-leaks"]
    flags += ["--losses", "l1", "giou", "--seeds", 1, "--output", tmp_path]
    assert main(["study", *map(str, flags), *words(settings)]) == 0
    assert "AP, Rotated IoU" in capsys.readouterr().out
    assert "rotate(" in (tmp_path / "report.html").read_text()


def test_the_labels_choose_the_model_unless_it_is_named(bars, shapes, tmp_path, monkeypatch):
    def chosen(labels, **settings):
        overrides = {"DATASETS.TRAIN": (str(labels),), "MODEL.DEVICE": "cpu"} | settings
        return completed(JobRequest("", overrides)).config_file.rpartition("/")[2].partition("_")[0]

    monkeypatch.chdir(tmp_path)
    assert chosen(bars / "train") == "rotated"
    assert chosen(bars / "train", **{"MODEL.META_ARCHITECTURE": "GeneralizedRCNN"}) == "faster"
    assert chosen(shapes / "train.json", **{"MODEL.META_ARCHITECTURE": "RotatedRCNN"}) == "rotated"


def test_polygons_are_trained_on_and_masks_are_refused(train, capsys):
    assert train(config=ROTATED, **{"MODEL.MASK_ON": True}) == 1
    assert "finds no masks" in capsys.readouterr().err
    assert train(config=ROTATED) == 0
    assert "rbox" in results_of(train.output)
