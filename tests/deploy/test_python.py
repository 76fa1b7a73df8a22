"""The project within someone's own program or notebook."""

import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from tiny import FASTER, assert_same_weights, narrow

import giou_rcnn
from giou_rcnn import Predictor
from giou_rcnn.checkpoint.file import read_checkpoint
from giou_rcnn.cli import main
from giou_rcnn.errors import UserError
from giou_rcnn.export.check import probe_image


def test_train_does_what_the_command_does_even_in_a_thread(train, tmp_path, monkeypatch):
    assert train() == 0
    monkeypatch.setattr("giou_rcnn.speed.tune_process", lambda: pytest.fail("the allocator is the host's"))
    data = train.shapes / "train.json", train.shapes / "val.json"
    options = {"config_file": FASTER, "overrides": narrow(FASTER, train.backbone), "output": tmp_path / "own"}
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(giou_rcnn.train, *data, **options).result()
    assert_same_weights(run.path / "model_final.pth", train.output / "model_final.pth")
    assert run.report.is_file() and run.predictor().steps == Predictor(run).steps == 4
    again = giou_rcnn.train(output=run, eval_only=True)
    assert again.path == run.path / "eval_1" and again.results["bbox"] == run.results["bbox"]
    with pytest.raises(UserError, match="--resume"):
        giou_rcnn.train(*data, **options)


def test_a_prediction_can_be_counted_cut_shown_and_converted(mask_run):
    found = Predictor(mask_run, 0.3, ["TEST.DETECTIONS_PER_IMAGE", 6])(probe_image(50, 70))
    flags = np.arange(len(found)) % 2 == 1
    some = found[flags]
    assert (len(found), len(some), len(found[0]), len(found[:0]), len(list(found))) == (6, 3, 1, 0, 6)
    np.testing.assert_array_equal(some.masks, found.masks[flags])
    assert repr(found[0]) == f"<Prediction: 1 {found.labels[0]} in 70x50>"
    assert Image.open(io.BytesIO(some._repr_jpeg_())).size == (70, 50)
    converted = some.to_supervision()
    np.testing.assert_array_equal(converted.xyxy, found.boxes[flags])
    np.testing.assert_array_equal(converted.area, some.masks.sum(axis=(1, 2)))
    assert converted["class_name"].tolist() == found.labels[1::2] and len(found[:0].to_supervision()) == 0


HOST = """
import ctypes, logging, os, sys
import numpy, torch
torch.set_num_threads(int(sys.argv[2]))
logging.basicConfig(level=logging.ERROR)
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
def state():
    block = libc.malloc(2**26)
    is_mapped = ctypes.c_size_t.from_address(block - 8).value & 2
    root = logging.getLogger()
    return is_mapped, torch.get_num_threads(), root.level, list(root.handlers), torch.is_grad_enabled()
before = state()
from giou_rcnn import Predictor
Predictor(sys.argv[1])(numpy.zeros((64, 64, 3), "uint8"))
assert state() == before, (state(), before)
"""


def test_a_predictor_leaves_the_allocator_the_threads_and_logging_alone(faster_run, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    done = subprocess.run([sys.executable, "-c", HOST, faster_run, "3"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_detectron2s_own_checkpoint_predicts_and_exports_with_its_config(faster_run, tmp_path, capsys):
    from detectron2.config import get_cfg
    from detectron2.engine import DefaultPredictor

    ours, cfg = read_checkpoint(faster_run / "model_final.pth"), get_cfg()
    torch.save({"model": ours.weights}, weights := tmp_path / "model.pth")
    settings = yaml.safe_load(ours.config.dump())
    for section in "RESNETS", "FPN", "RPN", "ROI_BOX_HEAD", "ROI_HEADS", "ANCHOR_GENERATOR", "BACKBONE":
        cfg.MODEL[section].update({key: settings["MODEL"][section][key] for key in cfg.MODEL[section]})
    cfg.merge_from_list(["MODEL.ROI_HEADS.NAME", "StandardROIHeads", "INPUT.MIN_SIZE_TEST", 64])
    cfg.MODEL.PIXEL_STD, cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = [58.0] * 3, ("mine",), ("mine",)
    (config := tmp_path / "config.yaml").write_text(cfg.dump())
    cfg.MODEL.DEVICE, cfg.MODEL.WEIGHTS, cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = "cpu", str(weights), 0.3
    expected = DefaultPredictor(cfg)(probe_image(50, 70)[..., ::-1].copy())["instances"]

    Image.fromarray(probe_image(50, 70)).save(tmp_path / "a.png")
    command = ["predict", *map(str, [weights, tmp_path / "a.png", "--output", tmp_path / "out"])]
    assert main(command) == 1
    assert "--config-file" in capsys.readouterr().err
    options = [
        "--config-file",
        str(config),
        "--set",
        "MODEL.DEVICE",
        "cpu",
        "--set",
        "GIOU.CLASS_NAMES",
        "['a', 'b', 'c']",
    ]
    assert main([*command, *options, "--min-score", "0.3"]) == 0
    found = json.loads((tmp_path / "out/detections.json").read_text())["annotations"]
    assert (
        [each["category_name"] for each in found] == ["abc"[index] for index in expected.pred_classes] != []
    )
    np.testing.assert_allclose([each["score"] for each in found], expected.scores, atol=1e-3)
    assert (
        main(["export", str(weights), "--config-file", str(config), "--output", str(tmp_path / "m.onnx")])
        == 0
    )
