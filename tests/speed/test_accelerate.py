import copy
import io

import pytest
import torch
from benchmarks.audit import losses_and_gradients
from detectron2 import solver
from detectron2.layers import Conv2d
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads.mask_head import MaskRCNNConvUpsampleHead
from detectron2.utils.events import EventStorage
from speed.tiny_models import tiny_batch, tiny_config, tiny_model

from giou_rcnn.errors import UserError
from giou_rcnn.speed import accelerate, build_optimizer, precision


class UnreadStorage(EventStorage):
    """Leaves values on the device, as the trainer's storage does."""

    def put_scalar(self, name, value, **_):
        pass


def seeded_step(model):
    torch.manual_seed(3)
    model.zero_grad()
    with UnreadStorage():
        sum(model(tiny_batch()[::2]).values()).backward()
    return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


def test_weights_may_load_after_a_step_into_a_copy_accelerated_twice():
    stock, first = tiny_model("mask", torch.float32), accelerate(tiny_model("mask", torch.float32))
    for value in first.state_dict().values():
        value.mul_(0.5)
    seeded_step(first)
    second = accelerate(copy.deepcopy(first))
    assert list(second.state_dict()) == list(stock.state_dict())
    second.load_state_dict(stock.state_dict())
    torch.testing.assert_close(seeded_step(second), seeded_step(accelerate(stock)), atol=0, rtol=0)


def test_a_pickled_module_stays_accelerated_on_its_own_weights():
    stream = io.BytesIO()
    torch.save(accelerate(Conv2d(2, 2, 1, bias=False)), stream)
    conv = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    conv.weight.data.zero_()
    y = conv(torch.ones(1, 2, 3, 3))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert not y.any()


def test_modules_with_behaviour_of_their_own_are_left_alone():
    class Doubling(Conv2d):
        def forward(self, x):
            return 2 * super().forward(x)

    for module in Doubling(1, 1, 1), ROIPooler(7, [1 / 4], 0, "ROIPool"):
        assert "forward" not in vars(accelerate(module))
    rpn = accelerate(tiny_model("faster", **{"RPN.CONV_DIMS": [-1, -1]})).proposal_generator
    assert "forward" not in vars(rpn)


def test_a_mask_head_of_the_users_own_gets_stocks_layout():
    class Own(MaskRCNNConvUpsampleHead):
        def layers(self, x):
            return super().layers(x.view(len(x), -1).view_as(x))

    model = tiny_model("mask", torch.float32)
    model.roi_heads.mask_head.__class__ = Own
    assert all(gradient.isfinite().all() for gradient in seeded_step(accelerate(model)))


def test_a_diverged_rpn_raises_as_in_stock(device):
    model = accelerate(tiny_model("faster", torch.float32))
    model.proposal_generator.rpn_head.anchor_deltas.bias.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="diverged"):
        seeded_step(model)


@pytest.mark.parametrize("clipping", ["value", "norm"])
def test_the_optimizer_makes_stocks_updates(device, clipping):
    cfg = tiny_config("faster")
    cfg.SOLVER.CLIP_GRADIENTS.CLIP_TYPE = clipping
    cfg.merge_from_list(["SOLVER.CLIP_GRADIENTS.ENABLED", True, "SOLVER.CLIP_GRADIENTS.CLIP_VALUE", 0.01])
    cfg.merge_from_list(["SOLVER.BIAS_LR_FACTOR", 2.0, "SOLVER.WEIGHT_DECAY", 0.1])
    models = accelerate(tiny_model("faster")), accelerate(tiny_model("faster"))
    for model, build in zip(models, (build_optimizer, solver.build_optimizer), strict=True):
        optimizer = build(cfg, model)
        for _ in range(2):
            losses_and_gradients(model, tiny_batch()[:1])
            optimizer.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


@pytest.mark.parametrize(
    "name, hardware, amp, expected",
    [
        ("auto", "CPU", False, torch.float32),
        ("auto", "CPU with bf16", False, torch.bfloat16),
        ("auto", "P100", False, torch.float32),
        ("auto", "V100", False, torch.float16),
        ("auto", "T4", False, torch.float16),
        ("auto", "A100", False, torch.bfloat16),
        ("auto", "A100", True, torch.float16),
        ("fp32", "A100", True, torch.float32),
        ("bf16", "CPU", False, torch.bfloat16),
    ],
)
def test_precision_follows_the_name_then_the_hardware(monkeypatch, name, hardware, amp, expected):
    capability = {"P100": (6, 0), "V100": (7, 0), "T4": (7, 5), "A100": (8, 0)}.get(hardware)
    monkeypatch.setattr(precision, "has_native_bf16", lambda _: hardware in ("CPU with bf16", "A100"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert precision.resolve_precision(name, "cuda" if capability else "cpu", amp) == expected


def test_an_unknown_precision_is_refused():
    with pytest.raises(UserError, match="auto, fp32, bf16, fp16"):
        precision.resolve_precision("half", "cpu")
