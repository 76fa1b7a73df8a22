"""The project's configs, as `GIoU/...` entries of Detectron2's model zoo."""

import functools
from typing import Any

from giou_rcnn.config.shipped import PREFIX, find_config, is_recipe
from giou_rcnn.errors import UserError
from giou_rcnn.modeling import pretrained


def install() -> None:
    """The zoo has no registry, but its functions call each other through their module."""
    try:
        from detectron2 import model_zoo
    except ModuleNotFoundError as error:
        # A user's own Detectron2 beside setuptools 82 or later. Our commands do without the zoo.
        if error.name == "pkg_resources":
            return
        raise

    stock_file, stock_config, stock_get = model_zoo.get_config_file, model_zoo.get_config, model_zoo.get
    if hasattr(stock_file, "__wrapped__"):
        return

    @functools.wraps(stock_file)
    def get_config_file(config_path: str) -> str:
        return str(find_config(config_path)) if config_path.startswith(PREFIX) else stock_file(config_path)

    @functools.wraps(stock_config)
    def get_config(config_path: str, trained: bool = False) -> Any:
        if trained and config_path.startswith(PREFIX):
            raise UserError(f"No trained weights are published for {config_path}")
        if _has_own_keys(config_path):
            from giou_rcnn.config.files import load_config

            cfg = load_config(config_path, ["GIOU.OPTIMIZER", "sgd"])  # stock's trainer has no other
            cfg.MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT = None  # the loss's own, should that be changed
            return cfg
        cfg = stock_config(config_path, trained)
        if config_path.startswith(PREFIX):
            pretrained.meet_settings(cfg)
        return cfg

    @functools.wraps(stock_get)
    def get(config_path: str, trained: bool = False, device: str | None = None) -> Any:
        if not _has_own_keys(config_path):
            return stock_get(config_path, trained, device)
        from giou_rcnn.checkpoint.file import read_checkpoint
        from giou_rcnn.checkpoint.weights import make_model

        cfg = get_config(config_path, trained)
        cfg.MODEL.DEVICE, cfg.GIOU.ACCELERATE = device or cfg.MODEL.DEVICE, False
        return make_model(cfg, read_checkpoint(cfg.MODEL.WEIGHTS), fine_tune=True)

    for module in (model_zoo, model_zoo.model_zoo):
        module.get_config_file, module.get_config, module.get = get_config_file, get_config, get


def _has_own_keys(name: str) -> bool:
    return name.startswith(PREFIX) and ("yolov3" in name.lower() or is_recipe(find_config(name)))
