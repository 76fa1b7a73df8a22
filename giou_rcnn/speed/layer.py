"""What the convolutions of every device share."""

from typing import NamedTuple

from torch import Tensor

Pair = tuple[int, int]


class Layer(NamedTuple):
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    relu: bool = False


def scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    return weight if scale is None else weight * scale.view(-1, 1, 1, 1)
