"""What a YAML config states, together with its bases."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from detectron2.utils.file_io import PathManager

from giou_rcnn.config.following import followed
from giou_rcnn.config.overrides import LENGTH, STEPS, flatten, steps_for
from giou_rcnn.config.shipped import PREFIX, find_config, is_recipe, is_shipped
from giou_rcnn.errors import UserError

_BASE = "_BASE_"


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """YAML would silently keep the later of two equal keys."""
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value != "<<":
                if key.value in lines:
                    raise yaml.YAMLError(
                        f"it has {key.value} twice, on lines {lines[key.value]} and {key.start_mark.line + 1}"
                    )
                lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


def files_behind(name: str, children: tuple[Path, ...] = ()) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each file's own settings, from the first base to the file itself."""
    path = Path(PathManager.get_local_path(name)) if "://" in name else find_config(name)
    if path.resolve() in children:
        raise UserError(f"{path} is its own {_BASE}")
    if path.suffix == ".py":
        raise UserError(f"{path} is a LazyConfig, which needs Detectron2's lazyconfig_train_net.py")
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not a YAML config: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a YAML config: it holds no settings")
    bases = content.pop(_BASE, [])
    for base in map(str, bases if isinstance(bases, list) else [bases]):
        beside = path.parent / Path(base).expanduser()
        elsewhere = "://" in base or (base.startswith(PREFIX) and not beside.exists())
        yield from files_behind(base if elsewhere else str(beside), (*children, path.resolve()))
    yield path, flatten(content)


def read_settings(name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The files' settings. A shipped schedule follows the length that a later file or an override gives."""
    settings: dict[str, Any] = {}
    schedule = None
    recipe: dict[str, Any] = {}
    later: dict[str, Any] = {}
    for path, own in files_behind(name):
        settings |= own
        recipe, later = (settings.copy(), {}) if is_recipe(path) else (recipe, later | own)
        if STEPS in own:
            schedule = settings.copy() if is_shipped(path) else None
    if schedule and LENGTH in schedule:
        settings[STEPS] = steps_for(schedule, overrides.get(LENGTH, settings[LENGTH]))
    if recipe:
        settings |= followed(recipe, {**later, **overrides})
    return settings | {"GIOU.STEPS_FOLLOW_LENGTH": bool(schedule and LENGTH in schedule)}
