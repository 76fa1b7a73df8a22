"""Which image is which: the longest common tail of the path decides, and an exact name beats a loose one."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

IMAGE_SUFFIXES = (
    *("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "tif", "tiff", "webp", "gif", "ppm", "pgm", "jp2"),
    *("avif", "heic", "heif"),
)


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and name.rpartition(".")[2].lower() in IMAGE_SUFFIXES


def parts_of(path: str) -> list[str]:
    return path.strip().replace("\\", "/").split("/")


def loose_name(name: str) -> str:
    """What survives a change of extension, case, URL escaping or Unicode form."""
    name = unicodedata.normalize("NFC", unquote(name)).lower()
    stem, _, suffix = name.rpartition(".")
    return stem if suffix in IMAGE_SUFFIXES else name


def _tails(path: str) -> Iterator[tuple[int, bool, tuple[str, ...]]]:
    """Each tail's length, whether it is exact, and its parts, from the most telling."""
    exact = tuple(part for part in parts_of(path) if part not in ("", "."))
    loose = tuple(map(loose_name, exact))
    for length in range(len(exact), 0, -1):
        yield length, True, exact[-length:]
        yield length, False, loose[-length:]


class PathIndex:
    def __init__(self, paths: Sequence[str]) -> None:
        self._by_tail: dict[Any, list[int]] = defaultdict(list)
        for position, path in enumerate(paths):
            for tail in _tails(path):
                self._by_tail[tail].append(position)

    def closest(self, path: str) -> tuple[tuple[int, bool], list[int]]:
        """How close the closest paths are, and their positions: none, one, or several that are in doubt."""
        return next(((t[:2], self._by_tail[t]) for t in _tails(path) if t in self._by_tail), ((0, False), []))


def could_be_same(path: str, labelled: str) -> bool:
    """Whether it agrees with the labels' name as far as the shorter goes.

    The folders of an absolute name or a URL were on the labeller's machine, so they say nothing.
    """
    ours, theirs = (
        [loose_name(part) for part in parts_of(each)[::-1] if part != "."] for each in (path, labelled)
    )
    if not theirs[-1] or theirs[-1].endswith(":"):
        theirs = theirs[:1]
    return all(one == other or {one, other} & {"", ".."} for one, other in zip(ours, theirs, strict=False))
