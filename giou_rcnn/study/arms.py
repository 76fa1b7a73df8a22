"""From the words after `--losses` to the settings that make one arm of a study differ from another."""

from collections.abc import Sequence
from typing import Any

import msgspec

from giou_rcnn.config import LOSS, LOSS_WEIGHT
from giou_rcnn.errors import UserError
from giou_rcnn.modeling.box_predictor import OWN_WEIGHTS, box_loss_weight

_BETA = "MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA"
ARM_KEYS = (LOSS, LOSS_WEIGHT, _BETA)
DEFAULT_LOSSES = ("smooth_l1", "iou", "giou")

# Detectron2's default baseline and the paper's are one loss to the config, with two betas.
_LOSSES: dict[str, dict[str, Any]] = {name: {LOSS: name} for name in OWN_WEIGHTS} | {
    "l1": {LOSS: "smooth_l1", _BETA: 0.0},
    "smooth_l1": {LOSS: "smooth_l1", _BETA: 1.0},
}


class Arm(msgspec.Struct, frozen=True):
    name: str
    overrides: dict[str, Any]

    @property
    def weight(self) -> float:
        return self.overrides[LOSS_WEIGHT]

    @property
    def folder(self) -> str:
        return self.name.replace(":", "_x")  # scp and Windows do not take a colon


def parse_arm(word: str) -> Arm:
    loss, colon, weight = word.partition(":")
    if loss not in _LOSSES:
        raise UserError(
            f"Unknown loss {loss!r}: --losses takes {', '.join(sorted(_LOSSES))}, or one with a weight, such "
            "as giou:5. Put KEY VALUE overrides after another option, not straight after the losses."
        )
    try:
        # Always named, so that a weight in the config file cannot hold for one arm alone.
        number = box_loss_weight(_LOSSES[loss][LOSS], float(weight) if colon else None)
    except ValueError:
        raise UserError(f"The weight in {word!r} must be a number of 0 or more, as in {loss}:5") from None
    return Arm(f"{loss}:{number:.12g}" if colon else loss, _LOSSES[loss] | {LOSS_WEIGHT: number})


def choose_arms(words: Sequence[str], earlier: Sequence[Arm] = ()) -> list[Arm]:
    """The baseline comes first. Earlier arms stay, and keep their order unless all are named again."""
    arms = [parse_arm(word) for word in words]
    if any(arm not in arms for arm in earlier):
        arms = [*earlier, *(arm for arm in arms if arm not in earlier)]
    for index, arm in enumerate(arms):
        if twin := next((other for other in arms[:index] if other.overrides == arm.overrides), None):
            raise UserError(
                f"{twin.name} and {arm.name} are the same loss with the same weight: name it once"
            )
    if len(arms) < 2:
        raise UserError("A study compares at least two losses, such as --losses l1 giou")
    return arms
