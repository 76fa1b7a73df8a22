import copy

import pytest
import torchvision
from speed.tiny_models import CONFIGS, tiny_batch, tiny_model

from giou_rcnn.speed import accelerate
from giou_rcnn.speed.audit import losses_and_gradients, relative_errors


@pytest.fixture(autouse=True)
def nms_of_float64_scores(monkeypatch):
    """Stock hands NMS fp32 boxes with the model's own scores, which torchvision refuses in float64."""
    nms = torchvision.ops.boxes.batched_nms
    monkeypatch.setattr(
        torchvision.ops.boxes, "batched_nms", lambda boxes, scores, *rest: nms(boxes, scores.float(), *rest)
    )


def assert_same_step(stock, batch):
    actual = losses_and_gradients(accelerate(copy.deepcopy(stock)), batch)
    expected = losses_and_gradients(stock, batch)
    assert actual.keys() == expected.keys()
    # Stock keeps boxes and the objectness loss in fp32 even in a float64 model.
    assert {
        name: error for name, error in relative_errors(actual, expected).items() if not error < 1e-5
    } == {}


@pytest.mark.parametrize("name", CONFIGS)
def test_losses_and_gradients_match_stock(name):
    assert_same_step(tiny_model(name), tiny_batch())
