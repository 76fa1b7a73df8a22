import pytest
import torch
import torchvision.ops as reference
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from giou_rcnn.ops import OVERLAP_LOSSES, giou_loss, iou_loss, pairwise_giou, pairwise_iou

REFERENCES = {
    "iou": lambda a, b: 1 - reference.box_iou(a, b).diagonal(),
    "giou": lambda a, b: reference.generalized_box_iou_loss(a, b, eps=0),
    "diou": lambda a, b: reference.distance_box_iou_loss(a, b, eps=0),
    "ciou": lambda a, b: reference.complete_box_iou_loss(a, b, eps=0),
}
each_loss = pytest.mark.parametrize("name", OVERLAP_LOSSES)


def random_boxes(count, seed, dtype=torch.float64):
    low, size = torch.rand(2, count, 2, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return torch.cat([low, low + size + 0.05], dim=1).to(dtype)


@each_loss
def test_values_and_gradients_match_torchvision(name):
    first, second = random_boxes(200, 0).requires_grad_(), random_boxes(200, 1).requires_grad_()
    ours, theirs = OVERLAP_LOSSES[name](first, second), REFERENCES[name](first, second)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(loss.sum(), (first, second)) for loss in (ours, theirs)]
    # torchvision's CIoU keeps an inner eps of 1e-7 whatever it is given.
    torch.testing.assert_close(*gradients, rtol=1e-4 if name == "ciou" else 1e-7, atol=1e-7)


def test_pairwise_measures_match_torchvision():
    first, second = random_boxes(7, 0), random_boxes(11, 1)
    torch.testing.assert_close(pairwise_iou(first, second), reference.box_iou(first, second))
    torch.testing.assert_close(pairwise_giou(first, second), reference.generalized_box_iou(first, second))
    assert pairwise_giou(first[:0], second).shape == (0, 11)


# CIoU's weight is held constant by definition, so its gradient is not its derivative.
@pytest.mark.parametrize("name", ["iou", "giou", "diou"])
def test_gradcheck(name):
    boxes = random_boxes(8, 2).requires_grad_(), random_boxes(8, 3).requires_grad_()
    assert torch.autograd.gradcheck(OVERLAP_LOSSES[name], boxes)


@each_loss
@pytest.mark.parametrize("scale", [1e-6, 1e-3, 1e3, 1e6])
def test_scale_changes_nothing(name, scale):
    first, second, loss = random_boxes(100, 0), random_boxes(100, 1), OVERLAP_LOSSES[name]
    scaled = (first * scale).float(), (second * scale).float()
    torch.testing.assert_close(loss(*scaled), loss(first, second).float(), rtol=0, atol=1e-5)
    assert loss(scaled[0], scaled[0]).abs().max() < 1e-6


@each_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_boxes_lose_nothing_more(name, dtype):
    first, second = ((random_boxes(100, seed) * 2000).to(dtype).requires_grad_() for seed in (0, 1))
    with torch.autocast("cpu", dtype):
        loss = OVERLAP_LOSSES[name](first, second)
    torch.testing.assert_close(loss, REFERENCES[name](first.double(), second.double()).float())
    assert torch.autograd.grad(loss.sum(), first)[0].isfinite().all()


@each_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_degenerate_boxes_have_finite_losses_and_small_gradients(name, dtype):
    kinds = [[0, 0, 0, 0], [3, 3, 3, 3], [0, 1, 4, 1], [2, 1, 9, 1], [2, 0, 2, 5], [4, 4, 1, 1], [1, 1, 4, 4]]
    boxes = torch.tensor(kinds, dtype=dtype)
    first = boxes.repeat_interleave(len(boxes), dim=0).requires_grad_()
    loss = OVERLAP_LOSSES[name](first, boxes.repeat(len(boxes), 1))
    assert ((loss >= 0) & (loss <= 2.5)).all()
    assert torch.autograd.grad(loss.sum(), first)[0].abs().max() < 2


@each_loss
def test_corners_may_come_in_either_order(name):
    first, second, loss = random_boxes(20, 0), random_boxes(20, 1), OVERLAP_LOSSES[name]
    assert torch.equal(loss(first[:, [2, 1, 0, 3]], second[:, [2, 3, 0, 1]]), loss(first, second))


@each_loss
def test_reductions_empty_input_and_nan(name):
    first, second, loss = random_boxes(5, 0), random_boxes(5, 1), OVERLAP_LOSSES[name]
    torch.testing.assert_close(loss(first, second, "sum"), loss(first, second).sum())
    torch.testing.assert_close(loss(first, second, "mean"), loss(first, second).mean())
    empty = torch.zeros(0, 4, requires_grad=True)
    assert loss(empty, empty, "mean") == 0
    assert loss(empty, empty, "mean").requires_grad
    assert loss(first * torch.nan, second).isnan().all()
    with pytest.raises(ValueError, match="reduction"):
        loss(first, second, "max")
    with pytest.raises(ValueError, match="shape"):
        loss(torch.zeros(3, 5), torch.zeros(3, 5))


@each_loss
def test_no_value_is_read_on_the_host(name):
    operators = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            return operator(*args, **kwargs or {})

    first, second = random_boxes(5, 0).requires_grad_(), random_boxes(5, 1)
    with Record():
        OVERLAP_LOSSES[name](first, second, "mean").backward()
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert operators
    assert not [operator for operator in operators if waits & set(operator.tags)]


def test_only_giou_draws_disjoint_boxes_together():
    box = torch.tensor([0.0, 0, 1, 1], requires_grad=True)
    target = torch.tensor([3.0, 0, 4, 1])
    assert giou_loss(box, target) == 1.5
    assert not torch.autograd.grad(iou_loss(box, target), box)[0].any()
    assert torch.autograd.grad(giou_loss(box, target), box)[0][[0, 2]].sum() < 0


position, side = st.floats(-100, 100), st.floats(0.01, 100)
box = st.builds(
    lambda x, y, w, h: torch.tensor([[x, y, x + w, y + h]], dtype=torch.float64),
    position,
    position,
    side,
    side,
)


@given(box, box, box, st.floats(1e-6, 1e6), position)
def test_the_papers_properties(a, b, c, scale, shift):
    giou = pairwise_giou(a, b).item()
    assert giou == pytest.approx(pairwise_giou(b, a).item())
    assert -1 <= giou <= pairwise_iou(a, b).item() + 1e-12 <= 1 + 2e-12
    assert giou == pytest.approx(pairwise_giou((a + shift) * scale, (b + shift) * scale).item(), abs=1e-8)
    assert giou_loss(a, c) <= giou_loss(a, b) + giou_loss(b, c) + 1e-9
