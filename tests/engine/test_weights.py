import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from tiny import narrow_config, weights_of

from giou_rcnn.checkpoint.file import read_checkpoint
from giou_rcnn.checkpoint.weights import first_non_finite, make_model
from giou_rcnn.errors import UserError


def stock_model(**settings):
    return build_model(narrow_config(**{"MODEL.ROI_HEADS.NAME": "StandardROIHeads"} | settings))


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("place", [0, 40_001, -1])
def test_one_value_that_is_not_finite_is_found(bad, place):
    weights = {"empty": torch.zeros(0), "count": torch.tensor(3), "large": torch.full((70_003,), 3e38)}
    assert first_non_finite(weights) is None
    weights["large"][place] = bad
    assert first_non_finite(weights) == "large"


def test_complex_weights_are_checked_too():
    weights = {"whole": torch.tensor([1 + 2j]), "broken": torch.tensor([complex(1, torch.nan)])}
    assert first_non_finite(weights) == "broken"


def test_our_checkpoints_load_in_stock_and_hold_plain_types(train):
    assert train() == 0
    model = stock_model(**{"MODEL.ROI_HEADS.NUM_CLASSES": 3})
    rest = DetectionCheckpointer(model).load(str(train.output / "model_final.pth"))
    torch.testing.assert_close(
        dict(model.state_dict()), weights_of(train.output / "model_final.pth"), rtol=0, atol=0
    )
    assert (rest["iteration"], rest["giou_rcnn"]["format_version"]) == (3, 1)


def test_stocks_checkpoints_load_here_with_numpy_scalars_and_configs_in_them(tmp_path):
    stock = stock_model()
    DetectionCheckpointer(stock, str(tmp_path)).save("stock", score=np.float64(0.5), cfg=get_cfg())
    assert_same_state(make_model(narrow_config(), read_checkpoint(tmp_path / "stock.pth")), stock)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_zoo_pickles_load(tmp_path, protocol):
    stock = stock_model()
    arrays = {name: value.numpy() for name, value in stock.state_dict().items()}
    content = {"model": arrays | {"pixel_mean": np.zeros(3)}, "__author__": "Detectron2 Model Zoo"}
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps(content, protocol))
    assert_same_state(make_model(narrow_config(), read_checkpoint(tmp_path / "zoo.pkl")), stock)


def test_a_backbone_in_msras_caffe2_form_loads_as_in_stock(tmp_path):
    branches = {"shortcut": "branch1", "conv1": "branch2a", "conv2": "branch2b", "conv3": "branch2c"}
    endings = {"weight": "w", "norm.weight": "bn_s", "norm.bias": "bn_b"}
    blobs = {"fc1000_w": np.zeros((1000, 8), np.float32)}
    for name, value in stock_model().backbone.bottom_up.state_dict().items():
        if "running" not in name:
            block, conv, ending = re.fullmatch(r"(stem|res\d\.\d)\.(\w+)\.(.*)", name).groups()
            stem = "conv1" if ending == "weight" else "res_conv1"
            layer = stem if block == "stem" else f"{block.replace('.', '_')}_{branches[conv]}"
            blobs[f"{layer}_{endings[ending]}"] = torch.rand_like(value).numpy()
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs, 2))
    stock = stock_model()
    DetectionCheckpointer(stock).load(str(tmp_path / "R-50.pkl"))
    model = make_model(narrow_config(), read_checkpoint(tmp_path / "R-50.pkl"), fine_tune=True)
    assert_same_state(model.backbone.bottom_up, stock.backbone.bottom_up)


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(("name", "save"), [("w.pkl", pickle.dump), ("w.pth", torch.save)])
def test_loading_runs_no_code(tmp_path, name, save):
    with (tmp_path / name).open("wb") as stream:
        save({"model": {}, "extra": TouchesAFile(tmp_path / "ran")}, stream)
    with pytest.raises(UserError, match="would run code"):
        read_checkpoint(tmp_path / name)
    assert not (tmp_path / "ran").exists()


STEM = "backbone.bottom_up.stem.conv1.weight"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda weights: weights | {STEM: weights[STEM] * torch.nan}, "NaN"),
        (lambda weights: weights | {STEM: weights[STEM][:2]}, r"\(2, 3, 7, 7\) there"),
        (lambda weights: {f"net.{name}": value for name, value in weights.items()}, "none of its"),
        (lambda weights: {n: value for n, value in weights.items() if "res4" not in n}, "no weights for"),
        (
            lambda weights: weights | {"backbone.bottom_up.res4.22.conv1.weight": weights[STEM]},
            "no place for",
        ),
    ],
)
def test_weights_that_do_not_fit_are_refused_before_anything_is_written(
    train, tmp_path, capsys, spoil, message
):
    torch.save(spoil(weights_of(train.backbone)), tmp_path / "bad.pth")
    assert train(**{"MODEL.WEIGHTS": tmp_path / "bad.pth"}) == 1
    assert re.search(message, capsys.readouterr().err)
    assert train() == 0


@pytest.mark.parametrize(
    ("weights", "message"), [("", "frozen batch norm"), ("nowhere.pth", "no weights file")]
)
def test_missing_weights_are_refused(train, capsys, weights, message):
    assert train(**{"MODEL.WEIGHTS": weights}) == 1
    assert message in capsys.readouterr().err


def test_a_backbone_alone_is_not_scored(train, capsys):
    assert train("--eval-only") == 1
    assert "no weights for backbone.fpn_lateral" in capsys.readouterr().err


def test_a_newer_format_is_refused(tmp_path):
    torch.save({"model": {}, "giou_rcnn": {"format_version": 99}}, tmp_path / "future.pth")
    with pytest.raises(UserError, match="newer giou_rcnn"):
        read_checkpoint(tmp_path / "future.pth")
