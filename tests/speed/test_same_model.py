import copy
import os
import sys

import pytest
import torch
from benchmarks.audit import float64_nms, losses_and_gradients, pinned_sampling, relative_errors
from detectron2.structures import BitMasks
from detectron2.utils.events import EventStorage
from speed.tiny_models import CONFIGS, tiny_batch, tiny_image, tiny_model
from torch.nn.parallel import DistributedDataParallel

from giou_rcnn import register
from giou_rcnn.speed import accelerate
from giou_rcnn.speed.precision import autocast


def assert_same_step(stock, batch):
    actual = losses_and_gradients(accelerate(copy.deepcopy(stock)), batch)
    expected = losses_and_gradients(stock, batch)
    assert actual.keys() == expected.keys()
    # Stock keeps boxes and the objectness loss in fp32 even in a float64 model.
    assert {
        name: error for name, error in relative_errors(actual, expected).items() if not error < 1e-5
    } == {}


@pytest.mark.parametrize("name", CONFIGS)
def test_losses_and_gradients_match_stock(device, name):
    assert_same_step(tiny_model(name), tiny_batch())


@pytest.mark.parametrize(
    "overrides",
    [
        {
            "RPN.BBOX_REG_LOSS_TYPE": "giou",
            "RPN.BBOX_REG_LOSS_WEIGHT": 2.0,
            "PROPOSAL_GENERATOR.MIN_SIZE": 12,
        },
        {"RPN.BOUNDARY_THRESH": 0, "RPN.BATCH_SIZE_PER_IMAGE": 4096, "ROI_HEADS.BATCH_SIZE_PER_IMAGE": 64},
        {"ROI_HEADS.IOU_THRESHOLDS": [0.1, 0.5], "ROI_HEADS.IOU_LABELS": [0, -1, 1]},
        {"ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": True, "RESNETS.STRIDE_IN_1X1": False, "RESNETS.NUM_GROUPS": 2},
        {
            "ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 2,
            "ROI_MASK_HEAD.POOLER_SAMPLING_RATIO": 2,
            "FPN.FUSE_TYPE": "avg",
        },
    ],
    ids=["rpn_loss", "too_few_candidates", "ignored_proposals", "agnostic_resnext", "fixed_sampling"],
)
def test_other_settings_match_stock(device, overrides):
    assert_same_step(tiny_model("mask", **overrides), tiny_batch())


@pytest.mark.parametrize("rois", [4, 64], ids=["fewer_rois_than_masks", "more_rois_than_masks"])
def test_bitmasks_beside_polygons_match_stock(device, rois):
    batch = tiny_batch()
    truth = batch[0]["instances"]
    truth.gt_masks = BitMasks.from_polygon_masks(truth.gt_masks, *truth.image_size)
    assert_same_step(tiny_model("mask", **{"ROI_HEADS.BATCH_SIZE_PER_IMAGE": rois}), batch)


def test_a_batch_without_objects_matches_stock(device):
    assert_same_step(tiny_model("mask"), [tiny_image(67, 53, [])])


def test_the_giou_head_matches_its_plain_self_and_logs_the_same(device):
    register()
    plain = tiny_model(
        "mask", **{"ROI_HEADS.NAME": "GIoUROIHeads", "ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": "giou"}
    )
    assert_same_step(plain, tiny_batch())
    logs, batch = [], tiny_batch()
    for model in plain, accelerate(copy.deepcopy(plain)):
        with EventStorage() as storage, pinned_sampling(), float64_nms():
            model(batch)
        logs.append({name: value for name, (value, _) in storage.latest().items()})
    assert logs[1] == pytest.approx(logs[0], abs=1e-5)


@pytest.mark.parametrize("name", ["mask", "cascade", "c4"])
def test_detections_match_stock(device, name):
    stock = tiny_model(name).eval()
    with torch.no_grad(), float64_nms():
        found = [
            m.inference(tiny_batch(), do_postprocess=False) for m in (accelerate(copy.deepcopy(stock)), stock)
        ]
    for actual, expected in zip(*found, strict=True):
        assert len(expected) > 0
        torch.testing.assert_close(actual.pred_boxes.tensor, expected.pred_boxes.tensor)
        for field in "scores", "pred_classes", "pred_masks":
            torch.testing.assert_close(actual.get(field), expected.get(field), atol=1e-6, rtol=0)


# Rounding depends on the CPU. On Skylake our worst gradient in bf16 is off by 0.25, and stock's own by 0.41.
@pytest.mark.parametrize(
    ("dtype", "loss_error", "gradient_error"), [(torch.bfloat16, 0.01, 0.3), (torch.float16, 0.002, 0.1)]
)
def test_under_autocast_all_losses_and_gradients_are_near_stocks(device, dtype, loss_error, gradient_error):
    stock, batch, proposals = tiny_model("mask", torch.float32), tiny_batch()[:1], []
    ours = accelerate(copy.deepcopy(stock))
    # Rounding changes which proposals survive NMS, so both second stages get stock's.
    stock.proposal_generator.register_forward_hook(lambda _, __, output: proposals.extend(output[0]))
    ours.proposal_generator.register_forward_hook(lambda _, __, output: (proposals, output[1]))
    expected = losses_and_gradients(stock, batch)
    actual = losses_and_gradients(ours, batch, dtype)
    assert actual.keys() == expected.keys()
    assert all(value.dtype == torch.float32 for value in actual.values())
    errors = relative_errors(actual, expected)
    assert {name: e for name, e in errors.items() if name.startswith("loss") and not e < loss_error} == {}
    assert {name: e for name, e in errors.items() if not e < gradient_error} == {}


def test_under_autocast_boxes_and_scores_are_fp32(device):
    model = accelerate(tiny_model("mask", torch.float32)).eval()
    with torch.no_grad(), autocast(device, torch.bfloat16):
        (found,) = model.inference(tiny_batch()[:1], do_postprocess=False)
    for values in found.pred_boxes.tensor, found.scores:
        assert values.dtype == torch.float32
        assert not torch.equal(values, values.bfloat16().float())
    assert found.pred_masks.dtype == torch.float32


def _two_steps_under_ddp(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = DistributedDataParallel(accelerate(tiny_model("mask")), broadcast_buffers=False)
    for _ in range(2):  # the second fails if the first left a parameter without gradient
        result = losses_and_gradients(model, [tiny_batch()[rank]])
    torch.save(result, f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_processes_average_stock_gradients_when_one_has_no_objects(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.multiprocessing.spawn(_two_steps_under_ddp, (tmp_path,), nprocs=2)
    first, second = (losses_and_gradients(tiny_model("mask"), [image]) for image in tiny_batch()[:2])
    mean = {f"module.{name}": (first[name] + second[name]) / 2 for name in first if "." in name}
    for rank in range(2):
        assert max(relative_errors(torch.load(tmp_path / f"{rank}.pt"), mean).values()) < 1e-5
