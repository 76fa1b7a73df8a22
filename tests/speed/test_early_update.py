from unittest import mock

import pytest
import torch
from speed.tiny_models import tiny_batch, tiny_config, tiny_model
from tiny import assert_same_weights

from giou_rcnn.speed import accelerate, build_optimizer, early_update
from giou_rcnn.speed.audit import losses_and_gradients


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(early_update, "BUCKET_SIZE", 500)


@pytest.mark.parametrize("name", ["mask", "cascade", "c4"])
def test_weights_are_those_of_one_update_after_the_backward_pass(name):
    early, late = (accelerate(tiny_model(name, torch.float32)) for _ in range(2))
    early_optimizer, late_optimizer = (build_optimizer(tiny_config(name), model) for model in (early, late))
    for _ in range(2):
        with early_update.during_backward(early_optimizer):
            few = losses_and_gradients(early, tiny_batch()[:1])
        every = losses_and_gradients(late, tiny_batch()[:1])
        assert len(few) < len(every) / 3
        early_optimizer.step()
        late_optimizer.step()
    torch.testing.assert_close(early.state_dict(), late.state_dict(), rtol=0, atol=0)
    assert losses_and_gradients(early, tiny_batch()[:1]).keys() == every.keys()  # the hooks are gone


def test_a_model_with_foreign_code_is_updated_afterwards():
    class Foreign(torch.nn.Identity):
        pass

    cfg, model = tiny_config("faster"), tiny_model("faster")
    assert early_update.suits(cfg, model)
    model.roi_heads.extra = Foreign()
    assert not early_update.suits(cfg, model)


@pytest.mark.parametrize(
    "settings",
    [{}, {"GIOU.ACCUMULATION_STEPS": 2}, {"SOLVER.CLIP_GRADIENTS.ENABLED": True}, {"GIOU.PRECISION": "fp16"}],
    ids=["plain", "two_passes", "clipped", "scaled"],
)
def test_a_run_ends_in_the_same_weights_without_it(train, tmp_path, monkeypatch, settings):
    with mock.patch.object(early_update, "during_backward", wraps=early_update.during_backward) as used:
        assert train(**settings) == 0
    assert used.called == (not settings)
    monkeypatch.setattr(early_update, "suits", lambda *_: False)
    assert train(output=tmp_path / "late", **settings) == 0
    assert_same_weights(train.output / "model_final.pth", tmp_path / "late/model_final.pth")
