"""A detector's choice of box loss."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from giou_rcnn.errors import UserError


@dataclass(frozen=True)
class BoxLoss:
    key: str  # the setting that names the loss
    weight_key: str
    own_weights: Mapping[str, float]  # of each loss on offer; the paper's baseline comes first

    def weight(self, loss: str, weight: float | None) -> float:
        """Check a choice of box loss, and return its weight: the loss's own if none is named."""
        if loss not in self.own_weights:
            raise UserError(f"Unknown box loss {loss!r}: {self.key} is one of {', '.join(self.own_weights)}")
        if weight is None:
            return self.own_weights[loss]
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise UserError(f"{self.weight_key} must be a number of 0 or more, not {weight!r}")
        return float(weight)
