import itertools
import math

import pytest
import torch
from benchmarks.audit import DeviceWork
from detectron2.utils.events import EventStorage
from torchvision import ops

from giou_rcnn.config.defaults import default_config
from giou_rcnn.engine.history import MeanStorage
from giou_rcnn.modeling.yolo.anchors import Anchors
from giou_rcnn.modeling.yolo.losses import YOLOLosses

SIDE, CLASSES, IGNORE = 64, 3, 0.3
SHAPES = torch.tensor(default_config().MODEL.YOLO.ANCHORS, dtype=torch.float64) / 6
BOX_LOSSES = {
    "iou": lambda a, b: 1 - ops.box_iou(a[None], b[None])[0, 0],
    "giou": ops.generalized_box_iou_loss,
    "diou": ops.distance_box_iou_loss,
    "ciou": ops.complete_box_iou_loss,
}


def cross_entropy(logit, target):
    return -(logit if target else -logit).sigmoid().log()


def one_anchor_at_a_time(outputs, boxes, classes, loss):
    """Darknet's loops over one image."""
    owners = {}
    for box, label in zip(boxes, classes, strict=True):
        (x, y), (w, h) = ((box[:2] + box[2:]) / 2).tolist(), (box[2:] - box[:2]).tolist()
        shared = [min(w, aw) * min(h, ah) for aw, ah in SHAPES.tolist()]
        shape = max(range(9), key=lambda n: shared[n] / (w * h + SHAPES[n].prod() - shared[n]))
        stride = 8 << shape // 3
        owners[shape, y // stride, x // stride] = box, label, (x / stride % 1, y / stride % 1, w, h)

    sums, rows, ignored = torch.zeros(3, dtype=torch.float64), iter(outputs), 0
    for level, stride in enumerate((8, 16, 32)):
        for y, x, shape in itertools.product(*[range(SIDE // stride)] * 2, range(3 * level, 3 * level + 3)):
            row = next(rows)
            centre, size = (torch.tensor([x, y]) + row[:2].sigmoid()) * stride, SHAPES[shape] * row[2:4].exp()
            predicted = torch.cat([centre - size / 2, centre + size / 2])
            if (shape, y, x) not in owners:
                if (ops.box_iou(predicted[None], boxes) > IGNORE).any():
                    ignored += 1
                else:
                    sums[1] += cross_entropy(row[4], False)
                continue
            box, label, (tx, ty, w, h) = owners[shape, y, x]
            if loss == "mse":
                targets = [tx, ty, math.log(w / SHAPES[shape, 0]), math.log(h / SHAPES[shape, 1])]
                errors = [a - b for a, b in zip([*row[:2].sigmoid(), *row[2:4]], targets, strict=True)]
                sums[0] += (2 - w * h / SIDE**2) * sum(error**2 for error in errors) / 2
            else:
                sums[0] += BOX_LOSSES[loss](predicted, box)
            sums[1] += cross_entropy(row[4], True)
            sums[2] += sum(cross_entropy(logit, n == label) for n, logit in enumerate(row[5:]))
    assert ignored or not len(boxes)
    assert len(owners) < len(boxes) or not len(boxes)
    return sums


def random_batch(counts):
    torch.manual_seed(0)
    boxes = []
    for count in counts:
        size = 60 ** torch.rand(count, 1, dtype=torch.float64) * (1 - 0.4 * torch.rand(count, 2))
        corner = torch.rand(count, 2) * (SIDE - size)
        own = torch.cat([corner, corner + size], dim=1)
        boxes.append(torch.cat([own, own[:1] + 1e-3]))  # two that want one anchor
    classes = [torch.randint(CLASSES, (len(own),)) for own in boxes]
    outputs = torch.randn(len(counts), 252, 5 + CLASSES, dtype=torch.float64, requires_grad=True)
    return outputs, boxes, classes


@pytest.mark.parametrize("loss", ["mse", *BOX_LOSSES])
def test_losses_and_gradients_are_those_of_darknets_loops(loss):
    outputs, boxes, classes = random_batch([25, 0, 6])
    with EventStorage():
        actual = torch.stack(
            list(YOLOLosses(loss, 2.5, IGNORE)(outputs, Anchors(SHAPES, SIDE), boxes, classes).values())
        )
    expected = sum(one_anchor_at_a_time(*image, loss) for image in zip(outputs, boxes, classes, strict=True))
    expected = expected * torch.tensor([2.5, 1, 1]) / 3
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    gradients = [torch.autograd.grad(losses.sum(), outputs) for losses in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("loss", ["mse", "iou", "giou"])
@pytest.mark.parametrize("counts", [[0, 0], [4, 9]])
def test_wild_outputs_and_empty_batches_stay_finite_without_a_sync(cuda, loss, counts):
    outputs, boxes, classes = random_batch(counts)
    outputs = (300 * outputs).detach().float().cuda().requires_grad_()
    boxes, classes, shapes = (
        [own.cuda() for own in boxes],
        [own.cuda() for own in classes],
        SHAPES.float().cuda(),
    )
    with MeanStorage(), DeviceWork() as work:
        total = sum(YOLOLosses(loss, 1, 0.7)(outputs, Anchors(shapes, SIDE), boxes, classes).values())
        total.backward()
    assert total.isfinite() and outputs.grad.isfinite().all()
    assert work.launches.total() and not work.syncs.total()
