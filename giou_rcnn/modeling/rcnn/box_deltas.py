"""The regression targets of upright boxes."""

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from torch import Tensor


def box_deltas(transform: Box2BoxTransform, sources: Tensor, targets: Tensor) -> Tensor:
    """`transform.get_deltas`, without its assertion, for which the host would wait for a GPU."""
    source_size, target_size = (boxes[:, 2:] - boxes[:, :2] for boxes in (sources, targets))
    shift = (targets[:, :2] + 0.5 * target_size) - (sources[:, :2] + 0.5 * source_size)
    columns = torch.cat([shift / source_size, (target_size / source_size).log()], dim=1).unbind(1)
    return torch.stack(
        [weight * column for weight, column in zip(transform.weights, columns, strict=True)], 1
    )
