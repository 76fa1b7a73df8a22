import copy

import pytest
import torch
from detectron2.layers import batched_nms
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import Boxes, PolygonMasks

from giou_rcnn.data import read_dataset
from giou_rcnn.speed import accelerate
from giou_rcnn.speed.modules.mask_targets import MatchedMasks
from giou_rcnn.speed.modules.proposals import best_after_nms
from giou_rcnn.speed.modules.sampling import sample

AWKWARD_BOXES = [
    [0, 0, 148, 108],
    [-30, -20, 40, 50],
    [120, 90, 190, 140],
    [300, 300, 320, 330],
    [10, 10, 10, 10],
    [5, 40, 140, 40.5],
    [147, 107, 148, 108],
    [8, 8, 36, 36],
]


def random_boxes(count, extent, largest):
    corners = torch.rand(count, 2) * extent
    return torch.cat([corners, corners + 1 + torch.rand(count, 2) * largest], dim=1)


@pytest.mark.parametrize("levels", [1, 3])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("kind", ["ROIAlign", "ROIAlignV2"])
def test_pooler_matches_stock_on_and_past_the_border(device, kind, sampling_ratio, levels):
    torch.manual_seed(0)
    stock = ROIPooler(7, [1 / 4, 1 / 8, 1 / 16][:levels], sampling_ratio, kind, canonical_box_size=96)
    sizes = [(27, 37), (14, 19), (7, 10)][:levels]
    maps = [torch.randn(3, 37, *size, dtype=torch.float64).to(device).requires_grad_() for size in sizes]
    boxes = [Boxes(torch.tensor(AWKWARD_BOXES)), Boxes(torch.empty(0, 4)), Boxes(random_boxes(30, 100, 120))]
    boxes = [own.to(device) for own in boxes]
    actual, expected = accelerate(copy.deepcopy(stock))(maps, boxes), stock(maps, boxes)
    torch.testing.assert_close(actual, expected)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(pooled, maps, grad) for pooled in (actual, expected)))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e30])
def test_pooler_survives_the_boxes_of_a_diverged_model(device, value):
    pool = accelerate(ROIPooler(7, [1 / 4], 2 if device == "cuda" else 0, "ROIAlignV2"))
    boxes = Boxes(torch.tensor([[4, 4, 30, 30], [value, 3, 20, 1e30], [30, 30, 4, 4]], device=device))
    pooled = pool([torch.ones(1, 40, 9, 11, device=device)], [boxes]).cpu()
    torch.testing.assert_close(pooled[0], torch.ones(40, 7, 7))
    assert pooled.isfinite().all()


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_pooler_keeps_box_coordinates_out_of_bf16(device, sampling_ratio):
    stock = ROIPooler(7, [1 / 4], sampling_ratio, "ROIAlignV2")
    maps = torch.randn(1, 2, 8, 300, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
    boxes = [Boxes(torch.tensor([[1101.3, 3, 1130.9, 27]], device=device))]
    with torch.autocast(device, torch.bfloat16):
        actual = accelerate(copy.deepcopy(stock))([maps], boxes)
    torch.testing.assert_close(actual, stock([maps.float()], boxes).bfloat16(), atol=0.02, rtol=0)


def test_real_polygons_are_cropped_as_in_stock(real_data):
    dataset = read_dataset(real_data / "coco_tiny/annotations/instances_train2017.json")
    rows = dataset.trainable.nonzero()[0]
    masks = PolygonMasks([dataset.masks[row] for row in rows])
    torch.manual_seed(0)
    matches = torch.randint(len(rows), (2000,))
    boxes = masks.get_bounding_boxes().tensor[matches] + 5 * torch.randn(2000, 4)
    expected = masks[matches].crop_and_resize(boxes, 28)
    assert max(map(len, masks.polygons)) > 2 and 0.3 < expected.float().mean() < 0.7
    assert torch.equal(MatchedMasks(masks, matches).crop_and_resize(boxes, 28), expected)


@pytest.mark.parametrize("count, limit", [(0, 10), (1500, 50), (1500, 2000)])
def test_nms_keeps_what_stock_keeps(count, limit):
    torch.manual_seed(0)
    boxes, scores, groups = random_boxes(count, 60, 80), torch.linspace(1, 0, count), torch.arange(count) % 3
    expected = batched_nms(boxes, scores, groups, 0.7)[:limit]
    assert torch.equal(best_after_nms(boxes, scores, groups, 0.7, limit), expected)


@pytest.mark.parametrize("positives, negatives", [(9, 14), (2, 14), (9, 3), (0, 0)])
def test_sampler_draws_each_pair_as_often_as_stock(positives, negatives):
    torch.manual_seed(0)
    labels = torch.tensor([1] * positives + [-1] * 4 + [0] * negatives)
    draws = 1500
    ours, stock = torch.zeros(2, draws, len(labels))
    for draw in range(draws):
        indices, drawn_labels = sample(labels, 8, 0.5)
        ours[draw, indices[drawn_labels >= 0]] = 1
        stock[draw, torch.cat(subsample_labels(labels, 8, 0.5, 0))] = 1
    for label in -1, 0, 1:
        assert torch.equal(ours[:, labels == label].sum(1), stock[:, labels == label].sum(1))
    # Four standard errors of the difference of two frequencies.
    assert (ours.T @ ours - stock.T @ stock).abs().max() / draws < 4 * (0.5 / draws) ** 0.5
