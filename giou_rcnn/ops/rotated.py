"""The overlap of rotated boxes, which are Detectron2's (cx, cy, w, h, degrees anticlockwise)."""

import math

import torch
from torch import Tensor

from giou_rcnn.ops.overlap import checked_boxes, ratio


def _turned(points: Tensor, degrees: Tensor) -> Tensor:
    radians, (x, y) = degrees * (math.pi / 180), points.unbind(-1)
    cos, sin = radians.cos(), radians.sin()
    return torch.stack([x * cos + y * sin, y * cos - x * sin], dim=-1)


def _corners(half: Tensor) -> Tensor:
    """Of an upright box about the origin, in the order that gives a positive area."""
    x, y = half.unbind(-1)
    return torch.stack([x, y, -x, y, -x, -y, x, -y], dim=-1).unflatten(-1, (4, 2))


def _polygon_area(points: Tensor) -> Tensor:
    # From one of its own corners, so that a distant polygon loses no digits.
    x, y = (points - points[..., :1, :]).unbind(-1)
    return (x * y.roll(-1, -1) - y * x.roll(-1, -1)).sum(-1) / 2


def _area_within(outline: Tensor, half: Tensor) -> Tensor:
    """Cut each edge where it crosses a side's line, and press the outline into the box about the origin."""
    edges, half = outline.roll(-1, -2) - outline, half[..., None, :]
    is_parallel = edges.abs() <= torch.finfo(edges.dtype).eps * edges.abs().amax(-1, keepdim=True)
    steps = torch.where(is_parallel, math.inf, edges)
    crossings = torch.cat(
        [(half - outline) / steps, (-half - outline) / steps, torch.zeros_like(steps[..., :1])], -1
    )
    points = outline[..., None, :] + crossings.clamp(0, 1).sort(-1).values[..., None] * edges[..., None, :]
    return _polygon_area(points.flatten(-3, -2).clamp(-half, half)).clamp(min=0)


def _hull_area(first: Tensor, second: Tensor) -> Tensor:
    """Walk round all directions, and take the farthest corner in each.

    That corner can change only across a line through two corners, so one direction between each two such
    lines is enough. A tie picks among corners on one line, which leaves the area as it is.
    """
    points = torch.cat([first, second], -2)
    with torch.no_grad():
        bridges = (first[..., :, None, :] - second[..., None, :, :]).flatten(-3, -2)
        lines = torch.cat([first[..., :3, :].diff(dim=-2), second[..., :3, :].diff(dim=-2), bridges], -2)
        normals = (torch.atan2(lines[..., 0], -lines[..., 1]) % math.pi).sort(-1).values
        between = (normals + torch.cat([normals[..., 1:], normals[..., :1] + math.pi], -1))[..., None] / 2
        reach = between.cos() * points[..., None, :, 0] + between.sin() * points[..., None, :, 1]
        farthest = torch.cat([reach.argmax(-1), reach.argmin(-1)], -1)
        noise = 8 * torch.finfo(points.dtype).eps * points.square().sum(-1).amax(-1)
    area = _polygon_area(points.gather(-2, farthest[..., None].expand(*farthest.shape, 2)))
    return torch.where(area <= noise, 0, area)  # boxes without area, on one line


class RotatedOverlap:
    """As `Overlap`, for shapes (..., 5). All is computed in the frame of `boxes2`."""

    def __init__(self, boxes1: Tensor, boxes2: Tensor) -> None:
        one, other = torch.broadcast_tensors(checked_boxes(boxes1, 5), checked_boxes(boxes2, 5))
        size1, size2 = one[..., 2:4].abs(), other[..., 2:4].abs()
        centre = _turned(one[..., :2] - other[..., :2], -other[..., 4])
        self._outline = centre[..., None, :] + _turned(_corners(size1 / 2), one[..., 4:] - other[..., 4:])
        self._half = size2 / 2
        area1, area2 = size1[..., 0] * size1[..., 1], size2[..., 0] * size2[..., 1]
        intersection = _area_within(self._outline, self._half).clamp(max=area1.minimum(area2))
        self._union = area1 + area2 - intersection
        self._iou = ratio(intersection, self._union)

    def iou(self) -> Tensor:
        return self._iou

    def giou(self) -> Tensor:
        """IoU less the share of the convex hull that neither box covers."""
        hull = _hull_area(self._outline, _corners(self._half))
        return self._iou - ratio(hull - self._union, hull)


def pairwise_rotated_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The (N, M) IoU of (N, 5) and (M, 5) boxes."""
    return RotatedOverlap(boxes1[..., :, None, :], boxes2[..., None, :, :]).iou()


def pairwise_rotated_giou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The (N, M) GIoU of (N, 5) and (M, 5) boxes."""
    return RotatedOverlap(boxes1[..., :, None, :], boxes2[..., None, :, :]).giou()
