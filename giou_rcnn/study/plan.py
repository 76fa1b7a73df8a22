"""What a study trains, and study.json, which keeps it from being mixed with another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from detectron2.config import CfgNode

from giou_rcnn.config.checks import depends_on_batch_split
from giou_rcnn.config.overrides import flatten
from giou_rcnn.config.roles import role_of
from giou_rcnn.errors import UserError
from giou_rcnn.families import FAMILIES
from giou_rcnn.families.family import Family
from giou_rcnn.files import write_json
from giou_rcnn.study.arms import ARM_KEYS, Arm

FORMAT_VERSION = 1
STUDY_FILE = "study.json"

_MICRO_BATCHES = "GIOU.ACCUMULATION_STEPS"


class Plan(msgspec.Struct, frozen=True):
    config_file: str
    overrides: dict[str, str]  # the user's KEY VALUE pairs, with absolute paths
    train: list[str]
    scored_on: dict[str, str]  # "val", and perhaps "test", to its labels
    arms: list[Arm]
    seeds: int
    gpus_per_run: int
    settings: dict[str, Any]  # what every run shares
    digests: dict[str, str]  # of the labels and the images of "train", and of each in `scored_on`
    images: str = ""  # their folder, if not a usual one
    former_defaults: dict[str, str] = {}  # overrides that undo a later release's changes

    @property
    def extent(self) -> tuple[int, int, int]:
        return len(self.arms), self.seeds, len(self.scored_on)

    @property
    def family(self) -> Family:
        return FAMILIES[self.settings["MODEL.META_ARCHITECTURE"]]

    @property
    def steps(self) -> int:
        return self.settings["SOLVER.MAX_ITER"]


def learning_settings(cfg: CfgNode) -> dict[str, Any]:
    """The settings that decide what a run learns, as JSON holds them."""
    settings = {key: value for key, value in flatten(cfg).items() if not role_of(key).study_may_change}
    if not depends_on_batch_split(cfg):
        del settings[_MICRO_BATCHES]  # the cure for running out of memory
    return msgspec.json.decode(msgspec.json.encode(settings))


def shared_settings(cfg: CfgNode) -> dict[str, Any]:
    return {key: value for key, value in learning_settings(cfg).items() if key not in (*ARM_KEYS, "SEED")}


def changed_settings(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Keys that only one side has come from another version of the project or of Detectron2."""
    return [f"{key} {old} -> {after[key]}" for key, old in before.items() if after.get(key, old) != old]


def check_same_study(earlier: Plan, plan: Plan, output: Path) -> None:
    changes = changed_settings(earlier.settings, plan.settings) + [
        f"other {role.removesuffix(' images')} {'images' if role.endswith(' images') else 'labels'}"
        for role, digest in earlier.digests.items()
        if plan.digests.get(role) != digest
    ]
    if _MICRO_BATCHES in plan.settings and plan.gpus_per_run != earlier.gpus_per_run:
        changes.append(f"--num-gpus {earlier.gpus_per_run} -> {plan.gpus_per_run}")
    if changes:
        raise UserError(
            f"{output} holds a study with other settings: {'; '.join(changes)}. Undo the change, or choose "
            "another --output. Seeds, losses and a --test set can be added."
        )


def read_plan(output: Path) -> Plan | None:
    path = output / STUDY_FILE
    if not path.exists():
        return None
    try:
        content = msgspec.json.decode(path.read_bytes(), type=dict)
        if (version := content.get("format_version")) != FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}; this giou-rcnn reads {FORMAT_VERSION}")
        return msgspec.convert(content.get("plan"), Plan)
    except msgspec.DecodeError as error:
        raise UserError(
            f"{path} is damaged: {error}. Delete it and repeat the study's command, which keeps its runs."
        ) from None


def write_study(output: Path, plan: Plan, findings: Any = None) -> None:
    write_json(output / STUDY_FILE, {"format_version": FORMAT_VERSION, "plan": plan, "findings": findings})
