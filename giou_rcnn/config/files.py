"""Configs read from a file, or from the text that a run stored."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode

from giou_rcnn.config.defaults import default_config
from giou_rcnn.config.overrides import apply_settings, flatten, parse_overrides
from giou_rcnn.config.shipped import find_config
from giou_rcnn.errors import UserError
from giou_rcnn.families import family_of
from giou_rcnn.modeling import pretrained


def read_config(name: str) -> CfgNode:
    """A YAML file or a `GIoU/` zoo name, over the defaults, on the best device present."""
    return _from_settings(read_settings(name))


def read_settings(name: str) -> dict[str, Any]:
    """What a config file and its bases state."""
    path = find_config(name)
    if path.suffix == ".py":
        raise UserError(f"{path} is a LazyConfig, which needs Detectron2's lazyconfig_train_net.py")
    try:
        return flatten(CfgNode.load_yaml_with_base(str(path), allow_unsafe=False))
    except (yaml.YAMLError, TypeError, AttributeError, UnicodeError) as error:
        raise UserError(f"{path} is not a YAML config: {' '.join(str(error).split())}") from error


def config_from_dump(text: str) -> CfgNode:
    """A config that `cfg.dump()` stored. Keys known only to another build of Detectron2 are left out."""
    known = flatten(default_config())
    return _from_settings(
        {key: value for key, value in flatten(yaml.safe_load(text)).items() if key in known}
    )


def names_device(settings: Mapping[str, Any]) -> bool:
    """A stored config has the device that it last ran on, which says nothing of this machine."""
    return "MODEL.DEVICE" in settings and "GIOU.CLASS_NAMES" not in settings


def _from_settings(settings: Mapping[str, Any]) -> CfgNode:
    cfg = default_config()
    apply_settings(cfg, settings)
    if not names_device(settings):
        cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    return cfg


def load_config(name: str, overrides: Sequence[Any] = ()) -> CfgNode:
    """A config by path or zoo name with `[KEY, VALUE, ...]` applied, ready for `build_model`."""
    cfg = read_config(str(name))
    apply_settings(cfg, named := parse_overrides(overrides))
    add_implied_settings(cfg, named)
    return cfg


def add_implied_settings(cfg: CfgNode, named: Collection[str]) -> None:
    """Write out what other settings imply, so that the config says what will run."""
    family, settings = family_of(cfg), flatten(cfg)
    weight = family.box_loss.weight(settings[family.box_loss.key], settings[family.box_loss.weight_key])
    apply_settings(cfg, {family.box_loss.weight_key: weight})
    pretrained.meet_settings(cfg, named)
