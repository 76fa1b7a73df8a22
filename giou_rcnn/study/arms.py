"""From the words after `--losses` to the settings that make one arm of a study differ from another."""

from collections.abc import Sequence
from typing import Any

import msgspec

from giou_rcnn.errors import UserError
from giou_rcnn.families import FAMILIES, RCNN, Family

_BETA = "MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA"
_WEIGHT_KEYS = tuple(family.loss_weight for family in FAMILIES.values())
ARM_KEYS = (*(family.loss for family in FAMILIES.values()), *_WEIGHT_KEYS, _BETA)


def papers_losses(family: Family) -> tuple[str, ...]:
    return next(iter(family.own_weights)), "iou", "giou"


def _losses(family: Family) -> dict[str, dict[str, Any]]:
    losses: dict[str, dict[str, Any]] = {name: {family.loss: name} for name in family.own_weights}
    if family is RCNN:  # Detectron2's default baseline and the paper's are one loss with two betas
        losses["l1"] = {family.loss: "smooth_l1", _BETA: 0.0}
        losses["smooth_l1"][_BETA] = 1.0
    return losses


class Arm(msgspec.Struct, frozen=True):
    name: str
    overrides: dict[str, Any]

    @property
    def weight(self) -> float:
        return next(self.overrides[key] for key in _WEIGHT_KEYS if key in self.overrides)

    @property
    def folder(self) -> str:
        return self.name.replace(":", "_x")  # scp and Windows do not take a colon


def parse_arm(word: str, family: Family) -> Arm:
    loss, colon, weight = word.partition(":")
    known = _losses(family)
    if loss not in known:
        raise UserError(
            f"Unknown loss {loss!r}: {family.name} takes {', '.join(sorted(known))}, or one with a weight, "
            "such as giou:5. Put KEY VALUE overrides after another option, not straight after the losses."
        )
    try:
        # Always named, so that a weight in the config file cannot hold for one arm alone.
        number = family.box_loss_weight(known[loss][family.loss], float(weight) if colon else None)
    except ValueError:
        raise UserError(f"The weight in {word!r} must be a number of 0 or more, as in {loss}:5") from None
    return Arm(f"{loss}:{number:.12g}" if colon else loss, known[loss] | {family.loss_weight: number})


def choose_arms(words: Sequence[str], family: Family, earlier: Sequence[Arm] = ()) -> list[Arm]:
    """The baseline comes first. Earlier arms stay, and keep their order unless all are named again."""
    arms = [parse_arm(word, family) for word in words]
    if any(arm not in arms for arm in earlier):
        arms = [*earlier, *(arm for arm in arms if arm not in earlier)]
    for index, arm in enumerate(arms):
        if twin := next((other for other in arms[:index] if other.overrides == arm.overrides), None):
            raise UserError(
                f"{twin.name} and {arm.name} are the same loss with the same weight: name it once"
            )
    if len(arms) < 2:
        raise UserError(
            f"A study compares at least two losses, such as --losses {papers_losses(family)[0]} giou"
        )
    return arms
