"""The ingredients of the fine-tuning configs."""

import copy
import pickle

import numpy as np
import pytest
import torch
from detectron2 import model_zoo
from detectron2.data import transforms as T
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from tiny import NARROW, narrow_config, weights_of, words
from torchvision.ops import box_iou

from giou_rcnn import load_config
from giou_rcnn.engine.optimizer import build_optimizer
from giou_rcnn.modeling.rcnn.augmentation import ResizedWindow
from giou_rcnn.modeling.rcnn.jitter import with_jittered_objects


def test_adamw_updates_as_torchs_plain_one_does_in_any_memory_layout():
    cfg = narrow_config()
    model = build_model(cfg).to(memory_format=torch.channels_last)
    twin = copy.deepcopy(model)
    groups = [
        {
            "params": [each],
            "lr": cfg.SOLVER.BASE_LR * (0.15 if "bottom_up" in name else 1),
            "weight_decay": 0.05 * (name.endswith("weight") and ".norm." not in name),
        }
        for name, each in twin.named_parameters()
    ]
    optimizers = build_optimizer(cfg, model), torch.optim.AdamW(groups, betas=(0.9, 0.95), foreach=False)
    for _ in range(3):
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            if ours.requires_grad:
                ours.grad = torch.randn(ours.shape)
                theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)


def test_a_summed_loss_is_the_sum_of_its_parts():
    torch.manual_seed(0)
    proposals = torch.tensor([[0.0, 0, 20, 20], [5, 5, 40, 30]])
    inputs = proposals, proposals + torch.rand(2, 4) * 4, torch.randn(2, 4), torch.tensor([0, 1])

    def weighted(loss):
        cfg = narrow_config(**{"MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": loss})
        predictor = build_model(cfg).roi_heads.box_predictor
        with EventStorage():
            return predictor.box_reg_loss(*inputs) * predictor.loss_weight["loss_box_reg"]

    torch.testing.assert_close(weighted("giou+l1"), weighted("giou") + weighted("smooth_l1") / 2)


def test_boxes_follow_their_pixels_into_a_window():
    np.random.seed(0)
    image, box, whole = np.zeros((600, 900, 3), np.uint8), np.array([[700.0, 90, 730, 110]]), 0
    image[90:110, 700:730] = 255
    for _ in range(40):
        sample = T.AugInput(image, boxes=box)
        ResizedWindow([480, 720], 1200, 200)(sample)
        assert np.prod(sample.image.shape[:2]) == pytest.approx(200**2, rel=0.03)
        if (sample.boxes >= 0).all() and (sample.boxes[0, 2:] <= sample.image.shape[1::-1]).all():
            rows, columns = np.nonzero(sample.image[..., 0] > 127)
            np.testing.assert_allclose(
                sample.boxes[0], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1
            )
            whole += 1
    assert whole > 20  # unaimed windows would hold it under a tenth of the time


@pytest.mark.parametrize(("kind", "task"), [("faster", "Detection"), ("mask", "InstanceSegmentation")])
def test_a_whole_coco_detector_loses_only_its_layers_for_each_class(train, backbone, tmp_path, kind, task):
    """On a narrow stand-in with the keys of Detectron2's file."""
    ours, theirs = (
        f"GIoU/finetune/{kind}_rcnn_R_50_FPN_giou_from_coco.yaml",
        f"COCO-{task}/{kind}_rcnn_R_50_FPN_3x.yaml",
    )
    assert model_zoo.get_checkpoint_url(theirs).endswith(
        load_config(ours).MODEL.WEIGHTS.removeprefix("detectron2:/")
    )
    stock = model_zoo.get_config(theirs)
    stock.merge_from_list(words({key: value for key, value in NARROW.items() if key.startswith("MODEL")}))
    state = build_model(stock).state_dict() | weights_of(backbone)
    (path := tmp_path / "coco.pkl").write_bytes(
        pickle.dumps(
            {"model": {k: v.numpy() for k, v in state.items()}, "__author__": "Detectron2 Model Zoo"}
        )
    )
    assert train(config=ours, **{"MODEL.WEIGHTS": path, "SOLVER.BASE_LR": 1e-12, "SOLVER.MAX_ITER": 1}) == 0
    after = weights_of(train.output / "model_final.pth")
    changed = {
        key.split(".")[-2]
        for key in state
        if after[key].shape != state[key].shape or not after[key].allclose(state[key], atol=1e-6)
    }
    assert changed == {"cls_score", "bbox_pred", *["predictor"] * (kind == "mask")}


def test_jittered_proposals_lie_around_each_images_own_objects():
    torch.manual_seed(0)
    objects = [
        torch.tensor([[0.0, 0, 40, 20], [100, 100, 110, 160]]),
        torch.empty(0, 4),
        torch.tensor([[50.0, 5, 60, 9]]),
    ]
    targets = [Instances((200, 200), gt_boxes=Boxes(own)) for own in objects]
    given = Instances((200, 200), proposal_boxes=Boxes(torch.ones(3, 4)), objectness_logits=torch.ones(3))
    extended = with_jittered_objects([given] * 3, targets, 200)
    assert list(map(len, [given, *extended])) == [3, 203, 3, 203]
    for place in 0, 2:
        overlaps, nearest = box_iou(extended[place].proposal_boxes.tensor[3:], objects[place]).max(dim=1)
        assert 0.25 <= overlaps.min() < 0.5 < overlaps.median() < overlaps.max() < 1
        assert len(nearest.unique()) == len(objects[place])


def test_weights_whose_pyramid_has_no_norm_keep_it_so(train, tmp_path):
    assert train(output=tmp_path / "plain", **{"MODEL.FPN.NORM": ""}) == 0
    assert train(**{"MODEL.WEIGHTS": tmp_path / "plain"}) == 0
    assert "backbone.fpn_lateral2.bias" in weights_of(train.output / "model_final.pth")
    assert "Starting afresh" not in (train.output / "log.txt").read_text()
