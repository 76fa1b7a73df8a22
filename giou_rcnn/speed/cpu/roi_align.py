"""RoIAlign on a CPU, over channels-last maps, with a backward pass that needs no atomic adds.

A bin's value is a weighted sum over a small rectangle of pixels, and each weight is the product of one
factor for the row and one for the column.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.modeling.poolers import ROIPooler
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from giou_rcnn.jit import compiled
from giou_rcnn.speed.cpu.lanes import LANES, load, store
from giou_rcnn.speed.cpu.loops import in_parallel, precise_type, tensor_loop
from giou_rcnn.speed.pixels import as_maps, as_rows

Indices = NDArray[np.int64]

# More in a bin than any real box needs. That of a diverged model must not make the loop endless.
MOST_SAMPLES = 2**14


class Axis(NamedTuple):
    """For R RoIs of B bins: bin (r, b) reads pixels first[r, b] up to stop[r, b], with factors[r, b]."""

    first: Indices
    stop: Indices
    factors: NDArray[np.float64]


class Level(NamedTuple):
    """The RoIs that read one level's maps, of this height and width. The others describe all RoIs."""

    rois: Indices
    images: Indices
    y: Axis
    x: Axis
    height: int
    width: int


@compiled
def sample_axis(start: Any, length: Any, size: Indices, bins: int, sampling_ratio: int) -> Axis:
    """For RoIs with a finite `start` and `length`, on maps of `size` pixels."""
    first, stop = np.zeros((2, len(start), bins), np.int64)
    factors = np.zeros((len(start), bins, int(min(np.abs(length).max() / bins, size.max())) + 3))
    for roi in range(len(start)):
        step, last = length[roi] / bins, size[roi] - 1
        samples = sampling_ratio if sampling_ratio > 0 else int(np.ceil(min(max(step, 0), MOST_SAMPLES)))
        for b in range(bins):
            for sample in range(samples):  # from left to right, even in a box that is inside out
                point = start[roi] + b * step + min(step, 0) + (sample + 0.5) * abs(step) / samples
                if -1 <= point <= size[roi]:
                    point = min(max(point, 0), last)
                    pixel = int(point)
                    if not stop[roi, b]:
                        first[roi, b] = pixel
                    stop[roi, b] = min(pixel + 1, last) + 1
                    factors[roi, b, pixel - first[roi, b]] += (pixel + 1 - point) / samples
                    factors[roi, b, pixel - first[roi, b] + 1] += (point - pixel) / samples
    return Axis(first, stop, factors)


class RoIAlign(torch.autograd.Function):
    """RoI r reads image `images[r]` of `maps[levels[r]]`. Only the maps receive a gradient."""

    @staticmethod
    def forward(ctx: Any, levels: Indices, images: Indices, y: Axis, x: Axis, *maps: Tensor) -> Tensor:
        shape = len(levels), maps[0].shape[1], y.first.shape[1], x.first.shape[1]
        ctx.shapes = [own.shape for own in maps]
        ctx.rois = [
            Level(np.flatnonzero(levels == level), images, y, x, *own.shape[2:])
            for level, own in enumerate(maps)
        ]
        bins = maps[0].new_empty(shape[0] * shape[2] * shape[3], shape[1])
        for own, rois in zip(maps, ctx.rois, strict=True):
            assert own.shape[:2] == maps[0].shape[:2], "All levels must have the same images and channels"
            in_parallel(_pool, len(rois.rois), as_rows(own.to(bins.dtype)).contiguous(), bins, rois)
        return as_maps(bins, shape).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        bins, gradients = as_rows(grad).contiguous(), []
        for (images, channels, height, width), rois in zip(ctx.shapes, ctx.rois, strict=True):
            pixels = bins.new_empty(images * height * width, channels)
            in_parallel(_spread, images * height, pixels, bins, rois, np.dtype(precise_type(bins)))
            gradients.append(as_maps(pixels, (images, channels, height, width)))
        return (None, None, None, None, *gradients)


@tensor_loop
def _pool(pixels: Any, bins: Any, level: Level, start: int, stop: int) -> None:
    rois, images, y, x, height, width = level
    down, across = y.first.shape[1], x.first.shape[1]
    zeros = load(pixels, -1, 0)
    for roi in rois[start:stop]:
        for i in range(down):
            for j in range(across):
                top, left = y.first[roi, i], x.first[roi, j]
                for c in range(0, pixels.shape[1], LANES):
                    total = zeros
                    for row in range(top, y.stop[roi, i]):
                        for column in range(left, x.stop[roi, j]):
                            weight = y.factors[roi, i, row - top] * x.factors[roi, j, column - left]
                            total = total + weight * load(
                                pixels, (images[roi] * height + row) * width + column, c
                            )
                    store(bins, (roi * down + i) * across + j, c, total)


@tensor_loop
def _spread(pixels: Any, bins: Any, level: Level, sum_type: Any, start: int, stop: int) -> None:
    """Each row of each image sums its own gradient, in at least fp32."""
    rois, images, y, x, height, width = level
    down, across, channels = y.first.shape[1], x.first.shape[1], pixels.shape[1]
    sums = np.empty((width, channels), sum_type)
    for line in range(start, stop):
        image, row = divmod(line, height)
        sums[:] = 0
        for roi in rois:
            for i in range(down if images[roi] == image else 0):
                top = y.first[roi, i]
                for j in range(across if top <= row < y.stop[roi, i] else 0):
                    left = x.first[roi, j]
                    for c in range(0, channels, LANES):
                        grad = load(bins, (roi * down + i) * across + j, c) * y.factors[roi, i, row - top]
                        for column in range(left, x.stop[roi, j]):
                            store(
                                sums,
                                column,
                                c,
                                load(sums, column, c) + grad * x.factors[roi, j, column - left],
                            )
        for column in range(width):
            for c in range(0, channels, LANES):
                store(pixels, line * width + column, c, load(sums, column, c))


def pool(
    pooler: ROIPooler, x: list[Tensor], boxes: NDArray[np.float64], images: Indices, levels: Indices
) -> Tensor:
    align, (down, across) = pooler.level_poolers[0], pooler.output_size
    offset, shortest = (0.5, -np.inf) if align.aligned else (0, 1)
    heights, widths = np.array([level.shape[2:] for level in x])[levels].T.copy()
    left, top, right, bottom = boxes.T.copy() / 2.0 ** (levels + pooler.min_level) - offset
    y_axis = sample_axis(top, (bottom - top).clip(shortest), heights, down, align.sampling_ratio)
    x_axis = sample_axis(left, (right - left).clip(shortest), widths, across, align.sampling_ratio)
    return RoIAlign.apply(levels, images, y_axis, x_axis, *x)
