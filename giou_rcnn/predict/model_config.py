"""The config and the class names of the weights to predict with."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from giou_rcnn.checkpoint.file import Checkpoint
from giou_rcnn.checkpoint.weights import follow_pyramid
from giou_rcnn.config.checks import check_settings
from giou_rcnn.config.files import add_implied_settings, best_device, read_config
from giou_rcnn.config.overrides import apply_settings, flatten
from giou_rcnn.errors import UserError
from giou_rcnn.families import family_of


def config_for(
    checkpoint: Checkpoint, config_file: str, named: Mapping[str, Any], min_score: float
) -> CfgNode:
    """Ours bring their own. Detectron2's need the `config_file` that they were trained with."""
    if checkpoint.config and config_file:
        raise UserError(f"{checkpoint.source} brings its own config: leave out --config-file, and use --set")
    if not checkpoint.config and not config_file:
        raise UserError(
            f"{checkpoint.source} was not trained by giou_rcnn, so it has no config or classes. "
            "Name the config that it was trained with by --config-file."
        )
    cfg = checkpoint.config or read_config(config_file)
    cfg.MODEL.DEVICE = best_device()
    cfg.GIOU.PRECISION = "auto"  # fp32, whatever it was trained in, unless an override names a type
    apply_settings(cfg, {family_of(cfg).min_score: min_score, **named})
    if config_file:
        add_implied_settings(cfg, named)
        follow_pyramid(cfg, checkpoint)
        _name_classes(cfg)
    check_settings(cfg, named)
    cfg.MODEL.WEIGHTS = checkpoint.source
    cfg.freeze()
    return cfg


def _name_classes(cfg: CfgNode) -> None:
    """As the user names them, or else as Detectron2 knows the training set's, or else by number."""
    key = family_of(cfg).num_classes
    count, given = flatten(cfg)[key], cfg.GIOU.CLASS_NAMES
    if given and len(given) != count:
        raise UserError(f"GIOU.CLASS_NAMES has {len(given)} names, but {key} is {count}")
    known = (MetadataCatalog.get(name).get("thing_classes", ()) for name in cfg.DATASETS.TRAIN)
    names = given or next((own for own in known if len(own) == count), range(count))
    cfg.GIOU.CLASS_NAMES = list(map(str, names))
