"""Where a YOLO data set keeps its images, labels and class names."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from giou_rcnn.data.formats.shapes import mentions, read_text, reading
from giou_rcnn.data.identity import is_image_name, parts_of
from giou_rcnn.data.locate import files_in, subfolder
from giou_rcnn.data.raw_labels import WrongFormat
from giou_rcnn.errors import UserError

SPLITS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
NAMES_FILES = "classes.txt", "obj.names", "classes.names", "labels.txt", "_darknet.labels"
_NAMED_SPLIT = re.compile(r"(.*\.ya?ml):(train|val|test)", re.IGNORECASE)


class Layout(NamedTuple):
    folder_of: dict[str, str]  # each image, and the folder that its id is relative to
    names: dict[int, str] | None
    has_keypoints: bool = False


def split_named(path: Path) -> tuple[Path, str | None]:
    """`data.yaml:val` names one of that file's splits."""
    found = _NAMED_SPLIT.fullmatch(str(path))
    return (Path(found[1]), found[2].lower()) if found else (path, None)


def read_description(path: Path) -> dict[str, Any]:
    try:
        # As text, or a class called "no" or "007" would change.
        content = yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict) or not ("names" in content or "nc" in content):
        raise WrongFormat(f"{path}: not a YOLO data.yaml, as it has no `names`.")
    return content


def entries_of(description: Mapping[str, Any], split: str) -> list[str]:
    entry: Any = next(filter(None, map(description.get, SPLITS[split])), [])
    return [each for each in (entry if isinstance(entry, list) else [entry]) if each not in ("null", "~")]


def _names_in_description(path: Path, description: Mapping[str, Any]) -> dict[int, str]:
    with reading(f"{path}: `names`"):
        names = description.get("names") or list(map(str, range(int(description["nc"]))))
        if isinstance(names, str):
            raise ValueError("it is neither a list nor a mapping")
        return {
            int(key): name.strip()
            for key, name in (names.items() if isinstance(names, dict) else enumerate(names))
        }


def of_description(path: Path, split: str, images: Path | None) -> Layout:
    description, here = read_description(path), path.absolute().parent
    if not (entries := entries_of(description, split)):
        raise UserError(f"{path}: has no `{split}` split.")
    roots = [*([images] if images else []), here / str(description.get("path") or ""), here]
    folder_of: dict[str, str] = {}
    for entry in entries:
        # Roboflow writes ../train/images for a folder beside the file. Other paths are another machine's.
        parts = [part for part in parts_of(entry) if part != ".."]
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        places = [
            root / name
            for name in (*([entry] * (".." not in entry)), *tails, entry)
            for root in roots
            if name
        ]
        if not (place := next(filter(Path.exists, places), None)):
            raise UserError(f"{path}: `{split}` names {entry}, which is not in {here}.")
        folder_of |= _images_of(Path(os.path.normpath(place.absolute())), here)
    return Layout(folder_of, _names_in_description(path, description), "kpt_shape" in description)


def of_folder(path: Path, images: Path | None) -> Layout:
    """A split's folder, its images/ or labels/, a folder with both kinds of file, or a list of images."""
    path = Path(os.path.normpath(path.absolute()))
    folder = path if path.is_dir() else path.parent
    place = (
        subfolder(path, "images")
        if subfolder(path, "labels").is_dir()
        else Path(swap_folder(f"{path}/", "labels", "images"))
    )
    folder_of = _images_of(images.absolute() if images else place if place.exists() else path, folder)
    for near in (subfolder(folder, "labels"), folder, *folder.parents[:2]):
        for file in files_in(near, ".yaml") + files_in(near, ".yml"):
            if mentions(file, "names"):
                description = read_description(file)
                return Layout(folder_of, _names_in_description(file, description), "kpt_shape" in description)
        for file in filter(Path.is_file, (near / name for name in NAMES_FILES)):
            return Layout(
                folder_of, dict(enumerate(line.strip() for line in read_text(file).rstrip().splitlines()))
            )
    return Layout(folder_of, None)


def swap_folder(path: str, old: str, new: str) -> str:
    before, found, after = path.rpartition(f"/{old}/")
    return f"{before}/{new}/{after}" if found else path


def _images_of(place: Path, root: Path) -> dict[str, str]:
    if place.is_dir():
        found = (
            f"{parent}/{name}" for parent, _, names in os.walk(place) for name in names if is_image_name(name)
        )
        return dict.fromkeys(
            sorted(path for path in found if "/." not in path[len(str(place)) :]), str(place)
        )
    files = []
    for number, line in enumerate(read_text(place).splitlines(), start=1):
        parts = parts_of(line)
        places = (
            base / "/".join(parts[start:]) for start in range(len(parts)) for base in (place.parent, root)
        )
        if line.strip() and not (file := next(filter(Path.is_file, places), None)):
            raise UserError(f"{place}, line {number}: there is no image {line.strip()}.")
        files += [os.path.normpath(str(file))] if line.strip() else []
    return dict.fromkeys(files, os.path.commonpath([file.rpartition("/")[0] for file in files] or ["/"]))
