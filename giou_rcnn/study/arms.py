"""From the words after `--losses` to the settings that make one arm of a study differ from another."""

from collections.abc import Sequence
from typing import Any

import msgspec

from giou_rcnn.errors import UserError
from giou_rcnn.families import FAMILIES, Family

_WEIGHT_KEYS = tuple(family.box_loss.weight_key for family in FAMILIES.values())
_LOSSES = [loss for family in FAMILIES.values() for loss in family.study_losses().values()]
ARM_KEYS = {*_WEIGHT_KEYS, *(key for loss in _LOSSES for key in loss)}


def papers_losses(family: Family) -> tuple[str, ...]:
    return next(iter(family.box_loss.own_weights)), "iou", "giou"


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
    known = family.study_losses()
    if loss not in known:
        raise UserError(
            f"Unknown loss {loss!r}: {family.name} takes {', '.join(sorted(known))}, or one with a weight, "
            "such as giou:5. Put KEY VALUE overrides after another option, not straight after the losses."
        )
    try:
        # Always named, so that a weight in the config file cannot hold for one arm alone.
        number = family.box_loss.weight(known[loss][family.box_loss.key], float(weight) if colon else None)
    except ValueError:
        raise UserError(f"The weight in {word!r} must be a number of 0 or more, as in {loss}:5") from None
    return Arm(f"{loss}:{number:.12g}" if colon else loss, known[loss] | {family.box_loss.weight_key: number})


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
