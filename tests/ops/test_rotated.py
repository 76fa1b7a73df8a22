import itertools

import numpy as np
import pytest
import shapely
import torch
from shapely import affinity

from giou_rcnn.ops import (
    RotatedOverlap,
    pairwise_iou,
    pairwise_rotated_giou,
    pairwise_rotated_iou,
    rotated_giou_loss,
    rotated_iou_loss,
)


def reference(one, other):
    """IoU and GIoU by shapely, whose plain overlay can fail on edges that nearly coincide."""
    a, b = (
        affinity.rotate(shapely.box(x - w / 2, y - h / 2, x + w / 2, y + h / 2), -t, (x, y))
        for x, y, w, h, t in (one, other)
    )
    areas = one[2] * one[3], other[2] * other[3]
    shared = shapely.intersection(a, b, grid_size=1e-12).area if all(areas) else 0
    union = sum(areas) - shared
    hull = shapely.MultiPoint([*a.exterior.coords, *b.exterior.coords]).convex_hull.area
    iou = shared / union if union else 0
    return iou, iou - ((hull - union) / hull if hull > 1e-12 else 0)


def random_pairs(count):
    return torch.tensor(
        np.random.default_rng(0).uniform((-4, -4, 0.5, 0.5, -360), (4, 4, 9, 9, 360), (2, count, 5))
    )


def degenerate_pairs():
    """Equal, nested, touching, parallel and flat boxes, as they are and turned together by 30 degrees."""
    boxes = list(itertools.product((0, 2), (0, 1), (0, 2, 4), (0, 2), (0, 45, 90, 180 + 1e-9)))
    pairs = torch.tensor([(a, b) for a in boxes for b in boxes[:24]], dtype=torch.float64).transpose(0, 1)
    centres = torch.view_as_real(torch.complex(pairs[..., 0], pairs[..., 1]) * np.exp(-1j * np.pi / 6))
    return torch.cat([pairs, torch.cat([centres, pairs[..., 2:4], pairs[..., 4:] + 30], -1)], 1)


@pytest.mark.parametrize("pairs", [random_pairs(2000), degenerate_pairs()], ids=["random", "degenerate"])
def test_overlaps_are_shapelys(pairs):
    expected = torch.tensor(list(map(reference, *pairs.tolist())), dtype=torch.float64)
    for order, (dtype, atol) in itertools.product(
        (pairs, pairs.flip(0)), ((torch.float64, 1e-9), (torch.float32, 1e-5))
    ):
        found = torch.stack([1 - loss(*order.to(dtype)) for loss in (rotated_iou_loss, rotated_giou_loss)], 1)
        # The GIoU of two flat boxes jumps when they leave one line, by an angle that fp32 cannot hold.
        rows = (pairs[..., 2:4].prod(2).sum(0) > 0) | (dtype == torch.float64)
        torch.testing.assert_close(found.double()[rows], expected[rows], rtol=0, atol=atol)


@pytest.mark.parametrize("loss", [rotated_iou_loss, rotated_giou_loss])
def test_gradients_are_right_and_stay_small_on_degenerate_pairs(loss):
    assert torch.autograd.gradcheck(lambda pairs: loss(*pairs), random_pairs(25).requires_grad_())
    for dtype in torch.float32, torch.float64:
        pairs = degenerate_pairs().to(dtype).requires_grad_()
        loss(*pairs, reduction="sum").backward()
        assert pairs.grad.isfinite().all()
        assert pairs.grad[:, (pairs[..., 2:4] > 0).all(2).all(0)].abs().max() < 10


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_scale_and_the_way_a_box_is_written_change_nothing(scale):
    one, other = random_pairs(20)
    factors = torch.tensor([scale] * 4 + [1], dtype=torch.float64)
    rewritten = one[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, 270])
    torch.testing.assert_close(
        pairwise_rotated_giou(rewritten * factors, other * factors), pairwise_rotated_giou(one, other)
    )


def test_unturned_boxes_have_the_upright_iou():
    pairs = random_pairs(20) * torch.tensor([1, 1, 1, 1, 0])
    corners = torch.cat([pairs[..., :2] - pairs[..., 2:4] / 2, pairs[..., :2] + pairs[..., 2:4] / 2], -1)
    torch.testing.assert_close(
        pairwise_rotated_iou(pairs[0], pairs[1, :7]), pairwise_iou(corners[0], corners[1, :7])
    )


def test_nothing_is_read_back_from_the_device():
    """A meta tensor has no values, so any read would raise."""
    boxes = torch.empty(3, 5, device="meta", dtype=torch.float16, requires_grad=True)
    loss = rotated_giou_loss(boxes, boxes.flip(0), "mean")
    loss.backward()
    assert (loss.dtype, boxes.grad.shape) == (torch.float32, (3, 5))


def test_nan_shows_and_no_boxes_are_allowed():
    assert RotatedOverlap(torch.ones(5, 5).fill_diagonal_(torch.nan), torch.ones(5)).giou().isnan().all()
    assert pairwise_rotated_giou(torch.ones(0, 5), torch.ones(3, 5)).shape == (0, 3)
