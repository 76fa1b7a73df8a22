import logging

import pytest
import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall, instantiate
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_model
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from tiny import NARROW
from torchvision.ops import box_iou, generalized_box_iou

from giou_rcnn.config.files import read_config
from giou_rcnn.config.overrides import apply_settings
from giou_rcnn.errors import UserError
from giou_rcnn.families import RCNN
from giou_rcnn.modeling import GIoUOutputLayers, GIoUROIHeads

FPN = "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"
HEADS = {
    "GIoUROIHeads": FPN,
    "GIoURes5ROIHeads": "COCO-Detection/faster_rcnn_R_50_C4_1x.yaml",
    "GIoUCascadeROIHeads": "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml",
}


def build(config=FPN, **settings):
    cfg = read_config(model_zoo.get_config_file(config))
    apply_settings(cfg, NARROW | {"MODEL.MASK_ON": False, "MODEL.RESNETS.NORM": "BN"} | settings)
    torch.manual_seed(0)
    return build_model(cfg)


def ours(**settings):
    return build(**{"MODEL.ROI_HEADS.NAME": "GIoUROIHeads"} | settings)


def step(model, boxes=((5, 8, 40, 50), (30, 20, 60, 44))):
    """Continues the random stream that building the model left."""
    boxes = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    targets = Instances((64, 64), gt_boxes=Boxes(boxes), gt_classes=torch.arange(len(boxes)) * 7)
    with EventStorage():
        losses = model([{"image": torch.rand(3, 64, 64) * 255, "instances": targets} for _ in range(2)])
    sum(losses.values()).backward()
    return losses, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("loss", ["giou", "smooth_l1", "diou"])
def test_one_seed_gives_stocks_weights_losses_and_gradients(head, loss):
    settings = {RCNN.box_loss.key: loss, RCNN.box_loss.weight_key: 10.0}
    stock = build(HEADS[head], **settings)
    expected = step(stock)
    model = build(HEADS[head], **settings, **{"MODEL.ROI_HEADS.NAME": head})
    assert type(model.roi_heads).__name__ == head
    torch.testing.assert_close(step(model), expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert all(value > 0 for value in expected[0].values())


@pytest.mark.parametrize("loss", ["iou", "giou", "diou", "ciou"])
def test_only_the_second_stages_box_loss_changes(loss):
    stock, _ = step(build(**{RCNN.box_loss.weight_key: 1.0}))
    losses, _ = step(ours(**{RCNN.box_loss.key: loss}))
    assert [name for name in stock if losses[name] != stock[name]] == ["loss_box_reg"]


@pytest.mark.parametrize("loss", ["smooth_l1", "giou"])
def test_images_without_objects_cost_no_box_loss_and_keep_the_graph(loss):
    losses, gradients = step(ours(**{RCNN.box_loss.key: loss}), boxes=())
    assert losses["loss_box_reg"] == 0
    assert not gradients["roi_heads.box_predictor.bbox_pred.weight"].any()


@pytest.mark.parametrize(
    ("settings", "weight"),
    [
        ({RCNN.box_loss.key: "iou"}, 10),
        ({RCNN.box_loss.key: "smooth_l1"}, 1),
        ({RCNN.box_loss.key: "giou", RCNN.box_loss.weight_key: "1"}, 1),
    ],
)
def test_each_loss_has_its_own_weight_and_logs_it(settings, weight, caplog):
    with caplog.at_level(logging.INFO, "giou_rcnn"):
        assert ours(**settings).roi_heads.box_predictor.loss_weight == {"loss_box_reg": weight}
    assert f"{settings[RCNN.box_loss.key]}, weight {weight}" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({RCNN.box_loss.key: "gIoU"}, "smooth_l1, iou, giou, diou, ciou"),
        ({RCNN.box_loss.weight_key: -1}, "0 or more"),
        ({RCNN.box_loss.weight_key: "ten"}, "0 or more"),
        ({"MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated"}, "rotated"),
        ({"MODEL.WEIGHTS": "hf://timm/resnet50.tv_in1k"}, "freeze"),
    ],
)
def test_bad_settings_are_refused_when_the_model_is_built(settings, message):
    with pytest.raises(UserError, match=message):
        ours(**settings)


@pytest.mark.parametrize("loss", ["smooth_l1", "iou"])
def test_foreground_overlaps_are_logged_and_background_is_ignored(loss):
    transform = Box2BoxTransform((10, 10, 5, 5))
    layers = GIoUOutputLayers(
        ShapeSpec(channels=4), box2box_transform=transform, num_classes=2, box_reg_loss_type=loss
    )
    proposals = torch.tensor([[0.0, 0, 10, 10], [5, 5, 9, 20], [3, 3, 3, 3]])
    targets = torch.tensor([[2.0, 2, 12, 12], [5, 6, 10, 20], [50, 50, 60, 60]])
    deltas = torch.zeros(3, 8)
    deltas[0, :4] = deltas[1, 4:] = deltas[2] = torch.nan  # other classes' and the background's
    with EventStorage() as storage:
        value = layers.box_reg_loss(proposals, targets, deltas, torch.tensor([1, 0, 2]))
    overlaps = box_iou(proposals, targets).diagonal()[:2]
    assert storage.latest()["fast_rcnn/fg_iou"][0] == pytest.approx(overlaps.mean())
    expected_giou = generalized_box_iou(proposals, targets).diagonal()[:2].mean()
    assert storage.latest()["fast_rcnn/fg_giou"][0] == pytest.approx(expected_giou)
    costs = 1 - overlaps if loss == "iou" else transform.get_deltas(proposals[:2], targets[:2]).abs()
    assert value == pytest.approx(costs.sum() / 3)


def test_the_head_can_be_built_from_a_lazy_config():
    heads = model_zoo.get_config("common/models/mask_rcnn_fpn.py").model.roi_heads
    heads._target_ = GIoUROIHeads
    heads.box_head.fc_dims = [8]
    heads.box_predictor = LazyCall(GIoUOutputLayers)(
        input_shape=ShapeSpec(channels=8),
        box2box_transform=LazyCall(Box2BoxTransform)(weights=(10, 10, 5, 5)),
        num_classes=80,
        box_reg_loss_type="iou",
    )
    predictor = instantiate(heads).box_predictor
    assert (predictor.box_reg_loss_type, predictor.loss_weight) == ("iou", {"loss_box_reg": 10})
