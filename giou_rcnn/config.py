"""The `GIOU` options, and configs read from a file and `KEY VALUE` overrides."""

import ast
import difflib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode, get_cfg

from giou_rcnn import hub
from giou_rcnn.errors import UserError
from giou_rcnn.families import FAMILIES, family_of
from giou_rcnn.model_zoo import find_config
from giou_rcnn.registration import register


def add_giou_config(cfg: CfgNode) -> None:
    """Add the project's options to a stock config, before any file is merged into it."""
    cfg.MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT = None  # the loss's own
    cfg.GIOU = CfgNode()
    cfg.GIOU.ACCELERATE = True
    cfg.GIOU.CUDA_GRAPHS = True
    cfg.GIOU.COMPILE = False  # train the backbone and FPN through torch.compile
    cfg.GIOU.PRECISION = "auto"  # or fp32, bf16, fp16
    cfg.GIOU.ACCUMULATION_STEPS = 1  # passes that each process splits its share of a batch into
    cfg.GIOU.IMAGES = ""  # where the training images are, if not in a usual place
    cfg.GIOU.VAL_IMAGES = ""
    cfg.GIOU.CLASS_NAMES = []  # filled in from the data

    cfg.MODEL.DARKNET = CfgNode({"STEM_OUT_CHANNELS": 32, "NORM": "BN"})
    cfg.MODEL.YOLO = yolo = CfgNode()
    yolo.NUM_CLASSES = 80
    # Widths and heights in pixels of the input, three for each of the strides 8, 16 and 32.
    yolo.ANCHORS = [
        [10, 13],
        [16, 30],
        [33, 23],
        [30, 61],
        [62, 45],
        [59, 119],
        [116, 90],
        [156, 198],
        [373, 326],
    ]
    yolo.CONV_DIMS = [128, 256, 512]
    yolo.NORM = "BN"
    yolo.BBOX_REG_LOSS_TYPE = "giou"
    yolo.BBOX_REG_LOSS_WEIGHT = None  # the loss's own
    yolo.IGNORE_THRESH = 0.7
    yolo.SCORE_THRESH_TEST = 0.005
    yolo.NMS_THRESH_TEST = 0.45
    cfg.INPUT.YOLO = CfgNode({"JITTER": 0.3, "HUE": 0.1, "SATURATION": 1.5, "EXPOSURE": 1.5})


def default_config() -> CfgNode:
    register()
    cfg = get_cfg()
    add_giou_config(cfg)
    return cfg


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Settings by dotted key."""
    settings = {}
    for name, value in node.items():
        key = f"{prefix}{name}"
        settings.update(flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value})
    return settings


def as_lists(value: Any) -> Any:
    """For comparing settings: a stored config has lists in place of nested tuples."""
    return [as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def _coerce(key: str, value: Any, default: Any) -> Any:
    """Read a value as the type of its default. yacs alone refuses 10 for 10.0, and "2024" for a folder."""
    given = value
    if isinstance(default, str) and isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value.capitalize() if isinstance(default, bool) else value)
    if isinstance(default, float) and type(value) is int:
        return float(value)
    if isinstance(default, list | tuple) and isinstance(value, list | tuple):
        return type(default)(value)
    if default is None or type(value) is type(default):
        return value
    kind = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}
    example = '("a",), (1,) or (1, 2)'
    raise UserError(f"{key} takes {kind.get(type(default), f'a list, such as {example}')}, not {given!r}")


def apply_settings(cfg: CfgNode, settings: Mapping[str, Any]) -> None:
    """Set dotted keys. Changing the loss without naming a weight gives that loss's own."""
    current, defaults = flatten(cfg), flatten(default_config())
    for family in FAMILIES.values():
        if family.loss in settings and settings[family.loss] != current[family.loss]:
            settings = {family.loss_weight: None, **settings}
    for key, value in settings.items():
        if key not in current:
            ending = [known for known in current if known.endswith(f".{key.upper()}")]
            nearest = ending[:3] or difflib.get_close_matches(key.upper(), current, n=1, cutoff=0)
            raise UserError(f"There is no setting {key}. Did you mean {' or '.join(nearest)}?")
        *path, name = key.split(".")
        node = cfg
        for part in path:
            node = node[part]
        node[name] = _coerce(key, value, defaults.get(key, current[key]))


def parse_overrides(words: Sequence[Any]) -> dict[str, Any]:
    for key in words[::2]:
        if "=" in key:
            raise UserError(f"Write overrides as KEY VALUE, with a space: {key.replace('=', ' ', 1)}")
    if len(words) % 2:
        raise UserError(f"Overrides come in KEY VALUE pairs, but got: {' '.join(map(str, words))}")
    return dict(zip(words[::2], words[1::2], strict=True))


def read_config(name: str) -> CfgNode:
    """A YAML file or a `GIoU/` zoo name, over the defaults, on the best device present."""
    return _from_settings(read_settings(name))


def read_settings(name: str) -> dict[str, Any]:
    """What a config file and its bases state."""
    register()  # before iopath first opens a file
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
    apply_settings(cfg, parse_overrides(overrides))
    settle(cfg)
    return cfg


def settle(cfg: CfgNode) -> None:
    """Write out what other settings imply, so that the config says what will run."""
    family, settings = family_of(cfg), flatten(cfg)
    weight = family.box_loss_weight(settings[family.loss], settings[family.loss_weight])
    apply_settings(cfg, {family.loss_weight: weight})
    hub.meet_settings(cfg)
