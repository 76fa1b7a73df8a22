"""Settings by dotted key, as `KEY VALUE` overrides name them."""

import ast
import difflib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from detectron2.config import CfgNode

from giou_rcnn.config.defaults import default_config
from giou_rcnn.errors import UserError
from giou_rcnn.families import FAMILIES

STEPS, LENGTH = "SOLVER.STEPS", "SOLVER.MAX_ITER"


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


def _items(value: Any) -> list[Any]:
    return [item for part in value for item in _items(part)] if isinstance(value, list | tuple) else [value]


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
        if (
            set(map(type, _items(default))) <= {int, float}
            and _items(default)
            and str in map(type, _items(value))
        ):
            raise UserError(f"{key} takes numbers without quotes, not {given!r}")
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
        if family.box_loss.key in settings and settings[family.box_loss.key] != current[family.box_loss.key]:
            settings = {family.box_loss.weight_key: None, **settings}
    for key, value in settings.items():
        if key not in current:
            ending = [known for known in current if known.endswith(f".{key.upper()}")]
            nearest = ending[:3] or difflib.get_close_matches(key.upper(), current, n=1, cutoff=0)
            raise UserError(f"There is no setting {key}. Did you mean {' or '.join(nearest)}?")
        *path, name = key.split(".")
        node = cfg
        for part in path:
            node = node[part]
        setattr(node, name, _coerce(key, value, defaults.get(key, current[key])))


def parse_overrides(words: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(words, Mapping):
        return dict(words)
    for key in words[::2]:
        if "=" in key:
            raise UserError(f"Write overrides as KEY VALUE, with a space: {key.replace('=', ' ', 1)}")
    if len(words) % 2:
        raise UserError(f"Overrides come in KEY VALUE pairs, but got: {' '.join(map(str, words))}")
    return dict(zip(words[::2], words[1::2], strict=True))


def steps_for(settings: Mapping[str, Any], length: Any) -> tuple[int, ...]:
    """The steps at which the rate drops, moved to the same places in a run of another length."""
    ratio = _coerce(LENGTH, length, 0) / settings[LENGTH]
    return tuple(sorted({max(1, round(step * ratio)) for step in _coerce(STEPS, settings[STEPS], (0,))}))
