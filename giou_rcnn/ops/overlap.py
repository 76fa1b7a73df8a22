"""The geometry behind every overlap measure and loss."""

import math

import torch
from torch import Tensor


def _is_zero(area: Tensor) -> Tensor:
    # Only where 1 / area**2 would overflow in backward. False for NaN, so that divergence shows.
    return area <= math.sqrt(torch.finfo(area.dtype).tiny)


def ratio(part: Tensor, whole: Tensor) -> Tensor:
    """part / whole, and 0 with no gradient where there is no whole. An added eps would depend on scale."""
    empty = _is_zero(whole)
    return torch.where(empty, 0, part / torch.where(empty, 1, whole))


def checked_boxes(boxes: Tensor, numbers: int) -> Tensor:
    if boxes.shape[-1:] != (numbers,):
        raise ValueError(f"Boxes must have shape (..., {numbers}), not {tuple(boxes.shape)}")
    # The area of a 256-pixel square is past fp16's range.
    return boxes.to(torch.promote_types(boxes.dtype, torch.float32))


def _ordered_corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    boxes = checked_boxes(boxes, 4)
    first, second = boxes[..., :2], boxes[..., 2:]
    return torch.minimum(first, second), torch.maximum(first, second)


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]  # prod's backward looks for zeros, which stalls a GPU


def _angle(size: Tensor) -> Tensor:
    is_point = _is_zero(size.square().sum(-1))
    return torch.atan2(size[..., 0], torch.where(is_point, 1, size[..., 1]))


class Overlap:
    """How `boxes1` and `boxes2`, of broadcastable shapes (..., 4), overlap. Measures have shape (...).

    Corners may come in either order. The arithmetic is fp32, or fp64 for fp64 boxes.
    """

    def __init__(self, boxes1: Tensor, boxes2: Tensor) -> None:
        low1, high1 = _ordered_corners(boxes1)
        low2, high2 = _ordered_corners(boxes2)
        self._size1, self._size2 = high1 - low1, high2 - low2
        self._corner_shifts = low1 - low2, high1 - high2
        self._enclosure = torch.maximum(high1, high2) - torch.minimum(low1, low2)
        intersection = _area((torch.minimum(high1, high2) - torch.maximum(low1, low2)).clamp(min=0))
        self._union = _area(self._size1) + _area(self._size2) - intersection
        self._iou = ratio(intersection, self._union)

    def iou(self) -> Tensor:
        return self._iou

    def giou(self) -> Tensor:
        """IoU less the share of the enclosing box that neither box covers."""
        enclosure = _area(self._enclosure)
        return self._iou - ratio(enclosure - self._union, enclosure)

    def diou(self) -> Tensor:
        """IoU less the squared distance of the centres, relative to the enclosing box's diagonal."""
        centre_shift = (self._corner_shifts[0] + self._corner_shifts[1]) / 2
        return self._iou - ratio(centre_shift.square().sum(-1), self._enclosure.square().sum(-1))

    def ciou(self) -> Tensor:
        """DIoU less a term for the difference in aspect ratio, whose weight carries no gradient."""
        aspect = (2 / math.pi * (_angle(self._size1) - _angle(self._size2))).square()
        weight = ratio(aspect, 1 - self._iou + aspect).detach()
        return self.diou() - weight * aspect


def pairwise_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The (N, M) IoU of (N, 4) and (M, 4) boxes."""
    return Overlap(boxes1[..., :, None, :], boxes2[..., None, :, :]).iou()


def pairwise_giou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The (N, M) GIoU of (N, 4) and (M, 4) boxes."""
    return Overlap(boxes1[..., :, None, :], boxes2[..., None, :, :]).giou()
