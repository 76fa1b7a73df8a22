"""The project's configs, as `GIoU/...` entries of Detectron2's model zoo."""

import difflib
import functools
from pathlib import Path
from typing import Any

from giou_rcnn import hub
from giou_rcnn.errors import UserError

PREFIX = "GIoU/"

# A wheel holds the configs inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def config_names() -> list[str]:
    return sorted(PREFIX + path.relative_to(CONFIGS).as_posix() for path in CONFIGS.glob("*/*.yaml"))


def find_config(name: str) -> Path:
    """The file for a path or a `GIoU/` name."""
    path = CONFIGS / name.removeprefix(PREFIX) if name.startswith(PREFIX) else Path(name)
    if not path.is_file():
        nearest = difflib.get_close_matches(name, config_names(), n=1, cutoff=0)[0]
        raise UserError(f"There is no config {name}. The nearest in the zoo is {nearest}")
    return path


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
        if _is_yolo(config_path):  # stock's defaults lack its keys
            from giou_rcnn.config import load_config

            return load_config(config_path)
        cfg = stock_config(config_path, trained)
        if config_path.startswith(PREFIX):
            hub.meet_settings(cfg)
        return cfg

    @functools.wraps(stock_get)
    def get(config_path: str, trained: bool = False, device: str | None = None) -> Any:
        if not _is_yolo(config_path):
            return stock_get(config_path, trained, device)
        from giou_rcnn.engine.checkpoint import read_checkpoint  # stock's cannot read Darknet's files
        from giou_rcnn.engine.weights import make_model

        cfg = get_config(config_path, trained)
        cfg.MODEL.DEVICE, cfg.GIOU.ACCELERATE = device or cfg.MODEL.DEVICE, False
        return make_model(cfg, read_checkpoint(cfg.MODEL.WEIGHTS), fine_tune=True)

    for module in (model_zoo, model_zoo.model_zoo):
        module.get_config_file, module.get_config, module.get = get_config_file, get_config, get


def _is_yolo(name: str) -> bool:
    return name.startswith(PREFIX) and "yolov3" in name.lower()
