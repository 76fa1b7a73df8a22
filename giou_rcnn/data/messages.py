"""Wording that the readers share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def first_few(items: Sequence[Any], limit: int = 5, name: Callable[[Any], str] = str) -> str:
    shown = ", ".join(name(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def tally(what: str, flags: ArrayLike, name: Callable[[int], str]) -> list[str]:
    """A line that counts and names the flagged records, or no line if there are none."""
    flagged = np.flatnonzero(flags).tolist()
    return [f"{what} ({len(flagged):,}): {first_few(flagged, name=name)}"] if flagged else []


def tally_of(what: str, items: Sequence[Any]) -> list[str]:
    return tally(what, [True] * len(items), lambda row: str(items[row]))


NOT_OBJECTS = "shapes passed over, as they outline no object"
