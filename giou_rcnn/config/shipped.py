"""The configs that come with the project, under their `GIoU/...` names."""

import difflib
from pathlib import Path

from giou_rcnn.errors import UserError

PREFIX = "GIoU/"


# A wheel holds the configs inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).parent.parent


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


def is_shipped(path: Path) -> bool:
    return path.resolve().is_relative_to(CONFIGS.resolve())


def is_recipe(path: Path) -> bool:
    """Whether it is one of our configs for the user's own data, and not one of the paper's."""
    return is_shipped(path) and path.resolve().parent.name in ("finetune", "quick_schedules")
