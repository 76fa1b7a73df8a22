"""Configs read from a file, or from the text that a run stored."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode

from giou_rcnn.config.defaults import default_config
from giou_rcnn.config.overrides import STEPS, apply_settings, flatten, parse_overrides
from giou_rcnn.config.yaml_files import read_settings
from giou_rcnn.data.pixel_range import UNMEASURED
from giou_rcnn.families import family_of
from giou_rcnn.modeling import pretrained


def read_config(name: str, overrides: Mapping[str, Any] | None = None) -> CfgNode:
    """A YAML file or a `GIoU/` zoo name, over the defaults, on the best device present.

    The overrides are not applied, but the schedule follows their length.
    """
    return _from_settings(read_settings(name, overrides or {}))


def config_from_dump(text: str) -> CfgNode:
    """A config that `cfg.dump()` stored. Keys known only to another build of Detectron2 are left out."""
    known = flatten(default_config())
    # Release 4cb9b70 stored no range, and took 16-bit images to use all of theirs.
    stored = {"GIOU.PIXEL_RANGE": list(UNMEASURED)} | flatten(yaml.safe_load(text))
    return _from_settings({key: value for key, value in stored.items() if key in known})


def names_device(settings: Mapping[str, Any]) -> bool:
    """A stored config has the device that it last ran on, which says nothing of this machine."""
    return "MODEL.DEVICE" in settings and "GIOU.CLASS_NAMES" not in settings


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _from_settings(settings: Mapping[str, Any]) -> CfgNode:
    cfg = default_config()
    apply_settings(cfg, settings)
    if not names_device(settings):
        cfg.MODEL.DEVICE = best_device()
    return cfg


def load_config(name: str, overrides: Sequence[Any] = ()) -> CfgNode:
    """A config by path or zoo name with `[KEY, VALUE, ...]` applied, ready for `build_model`."""
    cfg = read_config(str(name), named := parse_overrides(overrides))
    apply_settings(cfg, named)
    add_implied_settings(cfg, named)
    return cfg


def add_implied_settings(cfg: CfgNode, named: Collection[str]) -> None:
    """Write out what other settings imply, so that the config says what will run."""
    if STEPS in named:
        cfg.GIOU.STEPS_FOLLOW_LENGTH = False
    family, settings = family_of(cfg), flatten(cfg)
    weight = family.box_loss.weight(settings[family.box_loss.key], settings[family.box_loss.weight_key])
    apply_settings(cfg, {family.box_loss.weight_key: weight})
    pretrained.meet_settings(cfg, named)
