"""Where a YOLO data set keeps its images, labels and class names."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import yaml

from giou_rcnn.data.formats.shapes import mentions, read_text, reading
from giou_rcnn.data.identity import is_image_name, parts_of
from giou_rcnn.data.locate import files_in, subfolder
from giou_rcnn.data.raw_labels import WrongFormat
from giou_rcnn.errors import UserError

SPLITS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
NAMES_FILES = "classes.txt", "obj.names", "classes.names", "labels.txt", "_darknet.labels"
_NAMES_KEY = re.compile(r"""(^|[{,])\s*["']?(names|nc)["']?\s*:""", re.MULTILINE)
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
    return [
        str(each) for each in (entry if isinstance(entry, list) else [entry]) if each not in ("null", "~")
    ]


def _names_in_description(path: Path, description: Mapping[str, Any]) -> dict[int, str]:
    with reading(f"{path}: `names`"):
        names = description.get("names") or list(map(str, range(int(description["nc"]))))
        if isinstance(names, str):
            raise ValueError("it is neither a list nor a mapping")
        return {
            int(key): name.strip()
            for key, name in (names.items() if isinstance(names, dict) else enumerate(names))
        }


def is_description(file: Path) -> bool:
    return mentions(file, "names", "nc:") and bool(_NAMES_KEY.search(file.read_text("utf-8-sig", "replace")))


def descriptions_in(folder: Path) -> list[Path]:
    return list(filter(is_description, files_in(folder, ".yaml") + files_in(folder, ".yml")))


def _place_of(entry: str, path: Path, description: Mapping[str, Any], images: Path | None) -> Path | None:
    """Roboflow writes ../train/images for a folder beside the file. Other paths are another machine's."""
    here = path.absolute().parent
    roots = [*([images] if images else []), here / str(description.get("path") or ""), here]
    parts = [part for part in parts_of(entry) if part != ".."]
    tails = ["/".join(parts[start:]) for start in range(1, len(parts))]
    # A bare `images` could be another split's, unless the entry is a full path that names no split.
    is_foreign = PureWindowsPath(entry).root and not any(
        parts[-2:-1] == [name] for each in SPLITS.values() for name in each
    )
    tails = [tail for tail in tails if tail.lower() != "images" or is_foreign]
    inside = "/".join(parts)
    names = [entry, inside] if inside.lower() == "images" else [inside, entry]
    places = (root / name for name in (*names, *tails) for root in roots if name)
    return next((Path(os.path.normpath(place.absolute())) for place in places if place.exists()), None)


def of_description(path: Path, split: str, images: Path | None) -> Layout:
    description, here = read_description(path), path.absolute().parent
    if not (entries := entries_of(description, split)):
        raise UserError(f"{path}: has no `{split}` split.")
    folder_of: dict[str, str] = {}
    for entry in entries:
        if not (place := _place_of(entry, path, description, images)):
            raise UserError(f"{path}: `{split}` names {entry}, which is not in {here}.")
        folder_of |= _images_of(place, here)
    return Layout(folder_of, _names_in_description(path, description), "kpt_shape" in description)


def of_folder(path: Path, images: Path | None) -> Layout:
    """A split's folder, its images/ or labels/, a folder with both kinds of file, or a list of images."""
    path = Path(os.path.normpath(path.absolute()))
    folder = path if path.is_dir() else path.parent
    has_both = subfolder(path, "labels").is_dir()
    place = subfolder(path, "images") if has_both else Path(swap_folder(str(path), "labels", "images"))
    place = place if place.exists() else path
    folder_of = _images_of(images.absolute() if images else place, folder)
    for near in (subfolder(folder, "labels"), folder, *folder.parents[:2]):
        for file in descriptions_in(near):
            description = read_description(file)
            own = (
                _place_of(entry, file, description, None)
                for split in SPLITS
                for entry in entries_of(description, split)
            )
            # One in a folder above may describe another data set.
            if near == folder or any(
                each and (each.is_file() or place.is_relative_to(each) or each.is_relative_to(place))
                for each in own
            ):
                return Layout(folder_of, _names_in_description(file, description), "kpt_shape" in description)
        for file in filter(Path.is_file, (near / name for name in NAMES_FILES)):
            return Layout(
                folder_of, dict(enumerate(line.strip() for line in read_text(file).rstrip().splitlines()))
            )
    return Layout(folder_of, None)


def swap_folder(path: str, old: str, new: str) -> str:
    """The path with its last folder called `old` replaced, in whatever case either has on disk."""
    found = re.fullmatch(rf"(.*)/{old}(/.*|)", path, re.IGNORECASE)
    return f"{subfolder(Path(found[1] or '/'), new)}{found[2]}" if found else path


def _image_files(folder: Path) -> Iterator[str]:
    """Through links too, but each folder once."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and name[0] != ".")
        yield from (f"{parent}/{name}" for name in names if is_new and name[0] != "." and is_image_name(name))


def _images_of(place: Path, root: Path) -> dict[str, str]:
    if place.is_dir():
        return dict.fromkeys(sorted(_image_files(place)), str(place))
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
