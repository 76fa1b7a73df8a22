import gc
import weakref
from unittest import mock

import pytest
import tiny
import torch
from benchmarks.audit import losses_and_gradients
from detectron2 import solver
from speed.tiny_models import tiny_batch, tiny_config, tiny_model
from tiny import assert_same_weights

from giou_rcnn.speed import accelerate, build_optimizer, folded_weights
from giou_rcnn.speed.cpu import early_update
from giou_rcnn.speed.temporary import with_attributes


@pytest.fixture(autouse=True)
def unclipped(monkeypatch):
    monkeypatch.setitem(tiny.NARROW, "SOLVER.CLIP_GRADIENTS.ENABLED", False)


def train_both_ways(name, settings, dtype=torch.float64, compute=torch.float64, steps=3, prepare=None):
    """The weights' changes and the momenta, with the early update and with stock's optimiser."""
    cfg, results = tiny_config(name), []
    cfg.merge_from_list(["SOLVER.BASE_LR", 0.002, "SOLVER.WEIGHT_DECAY", 0.1, *settings])
    for early in True, False:
        model = accelerate(tiny_model(name, dtype))
        if prepare:
            prepare(model)
        before = {key: value.clone() for key, value in model.state_dict().items()}
        optimizer = (build_optimizer if early else solver.build_optimizer)(cfg, model)
        working = early_update.working_weights(model, optimizer, compute) if early else {}
        for _ in range(steps):
            with with_attributes(working):
                gradients = losses_and_gradients(model, tiny_batch()[:1], compute)
            assert any(key.endswith("res4.0.conv2.weight") for key in gradients) != early
            optimizer.step()
            for group in optimizer.param_groups:
                group["lr"] /= 2
        changes = {key: value - before[key] for key, value in model.state_dict().items()}
        momenta = {key: optimizer.state[value] for key, value in model.named_parameters()}
        results.append((changes, momenta))
    return results


@pytest.mark.parametrize(
    "name, settings", [("mask", []), ("cascade", []), ("c4", []), ("group_norm", ["SOLVER.NESTEROV", True])]
)
def test_weights_and_momenta_are_those_of_stocks_optimizer(name, settings):
    early, stock = train_both_ways(name, settings)
    torch.testing.assert_close(early, stock, rtol=1e-6, atol=1e-12)


def test_a_weight_that_two_layers_share_is_updated_once():
    def tie(model):
        model.backbone.fpn_output3.weight = model.backbone.fpn_output2.weight

    early, stock = train_both_ways("faster", [], prepare=tie)
    torch.testing.assert_close(early, stock, rtol=1e-6, atol=1e-12)


def test_in_bf16_the_update_is_that_of_casting_on_every_call():
    with mock.patch("giou_rcnn.speed.modules.convolutions.has_native_bf16", return_value=True):
        if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            pytest.skip("oneDNN has no bf16 on this CPU")
        (early, _), (late, _) = train_both_ways("mask", [], torch.float32, torch.bfloat16, steps=1)
    for key, change in late.items():
        assert (early[key] - change).norm() <= 0.01 * change.norm(), key


@pytest.mark.parametrize("rewrites", [["convolutions"], []], ids=["channels_last", "channels_first"])
def test_working_copies_stay_those_that_a_resumed_run_would_make(rewrites):
    model = accelerate(tiny_model("faster", torch.float32), rewrites)
    optimizer = build_optimizer(tiny_config("faster"), model)
    first, working = (early_update.working_weights(model, optimizer, torch.bfloat16) for _ in range(2))
    sum(own["weight"].square().sum() for own in working.values()).backward()
    fresh = early_update.working_weights(model, optimizer, torch.bfloat16)
    torch.testing.assert_close(list(working.values()), list(fresh.values()), rtol=0, atol=0)
    layer = model.backbone.bottom_up.res4[0].conv2
    assert not torch.equal(first[layer]["weight"], working[layer]["weight"])


def test_a_finished_runs_weights_are_freed():
    model = accelerate(tiny_model("faster", torch.float32))
    early_update.working_weights(model, build_optimizer(tiny_config("faster"), model), torch.bfloat16)
    weight = weakref.ref(model.roi_heads.box_head.fc1.weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_model_with_foreign_code_keeps_its_own_weights():
    class Foreign(torch.nn.Identity):
        pass

    cfg, model = tiny_config("faster"), tiny_model("faster")
    assert early_update.suits(cfg, model)
    assert folded_weights.folded_weights(model, torch.float64)
    model.roi_heads.extra = Foreign()
    assert not early_update.suits(cfg, model)
    assert not folded_weights.folded_weights(model, torch.float64)


@pytest.mark.parametrize(
    "settings",
    [
        {"GIOU.ACCUMULATION_STEPS": 2},
        {"SOLVER.CLIP_GRADIENTS.ENABLED": True},
        {"GIOU.PRECISION": "fp16"},
        {"SOLVER.MOMENTUM": 0.0},
    ],
    ids=["two_passes", "clipped", "scaled", "no_momentum"],
)
def test_other_steps_are_left_to_the_optimizer(train, settings):
    with mock.patch.object(early_update, "working_weights") as used:
        assert train(**settings) == 0
    assert not used.called


def test_a_run_ends_in_the_same_weights_without_it(train, tmp_path, monkeypatch):
    with mock.patch.object(early_update, "working_weights", wraps=early_update.working_weights) as used:
        assert train() == 0
    assert used.called
    monkeypatch.setattr(early_update, "suits", lambda *_: False)
    assert train(output=tmp_path / "late") == 0
    assert_same_weights(train.output / "model_final.pth", tmp_path / "late/model_final.pth", atol=1e-6)
