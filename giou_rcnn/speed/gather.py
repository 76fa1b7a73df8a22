"""Weighted sums of pixels from a feature pyramid, with a backward pass that needs no atomic adds."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from giou_rcnn.speed.pixels import as_maps, stack_levels


def sum_rows(table: Tensor, rows: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
    """Output i is the sum of weights[k] * table[rows[k]] for k from starts[i] up to starts[i + 1]."""
    return F.embedding_bag(
        rows, table, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def starts_of(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0, dtype=counts.dtype), (1, 0))


class WeightedGather(torch.autograd.Function):
    """`sum_rows` over `stack_levels(levels)`, where `outputs[k]` is the output that entry k adds to.

    Only the levels receive a gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor, starts: Tensor, outputs: Tensor, *levels: Tensor
    ) -> Tensor:
        weights = weights.to(levels[0].dtype)
        ctx.save_for_backward(rows, weights, outputs)
        ctx.shapes = [level.shape for level in levels]
        return sum_rows(stack_levels(levels), rows, weights, starts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, outputs = ctx.saved_tensors
        sizes = [images * height * width for images, _, height, width in ctx.shapes]
        rows, order = rows.sort(stable=True)
        counts = rows.new_zeros(sum(sizes)).index_add_(0, rows, torch.ones_like(rows))
        summed = sum_rows(grad.contiguous(), outputs[order], weights[order], starts_of(counts))
        return (None, None, None, None, *map(as_maps, summed.split(sizes), ctx.shapes))
