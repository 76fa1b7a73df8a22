"""Find the image files that labels name."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from giou_rcnn.data.identity import IMAGE_SUFFIXES, is_image_name, loose_name, parts_of
from giou_rcnn.data.messages import first_few
from giou_rcnn.data.raw_labels import RawLabels
from giou_rcnn.errors import UserError

_IMAGE_FOLDERS = ("JPEGImages", "images", "imgs", "img", "data")
_LABEL_FOLDERS = {"annotations", "masks", "labels"}
_SAMPLE = 50  # names that each candidate folder is tried with


def files_in(folder: Path, suffix: str) -> list[Path]:
    """The files with this suffix in any case, without hidden ones such as macOS's `._name`."""
    names = sorted(name for name in names_in(folder) if name.lower().endswith(suffix) and name[0] != ".")
    return [folder / name for name in names]


def subfolder(folder: Path, name: str) -> Path:
    """`folder / name`, in the case that it has on disk."""
    if (folder / name).is_dir():
        return folder / name
    return folder / next((each for each in names_in(folder) if each.lower() == name.lower()), name)


def usual_folders(labels_folder: Path, splits: Iterable[str]) -> list[Path]:
    """Where images lie relative to their labels. A split's own folder precedes one that splits share."""
    here = labels_folder.resolve() if ".." in labels_folder.parts else labels_folder.absolute()
    splits = [split for split in dict.fromkeys(splits) if split]
    folders = []
    for base in (here, *here.parents[:2]):
        shared = [base, *(subfolder(base, name) for name in _IMAGE_FOLDERS)]
        folders += [folder / split for split in splits for folder in shared]
        own = ("{}/images", "{}_images", "images_{}")
        folders += [base / pattern.format(split) for split in splits for pattern in own]
        numbered = re.compile(
            rf"(?:{'|'.join(map(re.escape, splits))})[_-]?(\d+|id|idation)"
        )  # val2017, valid
        folders += [
            each / name for each in shared for name in sorted(names_in(each)) if numbered.fullmatch(name)
        ]
        folders += shared
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def find_images(raw: RawLabels, folder: Path | None) -> list[str]:
    """A path for every image, from `folder` or else the usual folder that has the most of them."""
    source, names = raw.dataset.source, raw.dataset.image_files
    if folder is not None and not folder.is_dir():
        raise UserError(f"{folder}: no such folder of images.")
    finder = _Finder(trust_absolute=folder is None)

    def find(place: Path, rows: Sequence[int]) -> list[str]:
        root, others = str(place.absolute()), raw.other_image_names or names
        return [finder.find(root, names[row]) or finder.find(root, others[row]) for row in rows]

    rows = range(len(names))
    sample = rows[:: max(1, len(rows) // _SAMPLE)]

    def merit(place: Path) -> tuple[int, int, bool]:
        """Label masks often have their photos' names, or all but the extension."""
        found = {path: names[row] for row, path in zip(sample, find(place, sample), strict=True) if path}
        exact = sum(parts_of(path)[-1] == parts_of(name)[-1] for path, name in found.items())
        return len(found), exact, _LABEL_FOLDERS.isdisjoint(part.lower() for part in place.parts[-2:])

    best = folder or max(raw.image_folders, key=merit)
    paths = find(best, rows)
    if missing := [row for row in rows if not paths[row]]:
        where = f"in {best}" if folder or len(missing) < len(rows) else "in the usual places near it"
        listed = first_few(missing, name=lambda row: names[row] or f"id {raw.dataset.image_ids[row]!r}")
        raise UserError(
            f"{source}: {len(missing):,} of {len(rows):,} images are not {where}: {listed}. "
            "If they are elsewhere, name their folder with --images."
        )
    claimed: dict[str, str] = {}
    for name, path in zip(names, paths, strict=True):
        if claimed.setdefault(path, name) != name:
            raise UserError(f"{source}: images {claimed[path]!r} and {name!r} both lead to {path}.")
    return paths


class _Finder:
    """Matches names to files, listing each folder once."""

    def __init__(self, trust_absolute: bool) -> None:
        self._trust_absolute = trust_absolute
        self._listings: dict[str, tuple[set[str], dict[str, str]]] = {}

    def find(self, root: str, name: str) -> str:
        """The file's path, or "". Leading folders from the labeller's machine are dropped as needed."""
        parts = parts_of(name)
        folders = ["/".join([root, *parts[start:-1]]) for start in range(len(parts))]
        if self._trust_absolute and len(parts) > 1 and not parts[0]:
            folders.insert(0, "/".join(parts[:-1]))
        for folder in folders:
            exact, loose = self._listing(folder)
            match = parts[-1] if parts[-1] in exact else loose.get(loose_name(parts[-1]))
            if match:
                return f"{folder}/{match}"
        return ""

    def _listing(self, folder: str) -> tuple[set[str], dict[str, str]]:
        if folder not in self._listings:
            names = names_in(folder)
            loose: dict[str, str] = {}
            for name in names:
                if name.rpartition(".")[2].lower() in IMAGE_SUFFIXES:
                    key = loose_name(name)
                    loose[key] = "" if key in loose else name  # two candidates: do not guess
            self._listings[folder] = set(names), loose
        return self._listings[folder]


def names_in(folder: Path | str) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 - a Path for each of 100,000 images is slow
    except (OSError, ValueError):
        return []


def unlisted_images(paths: Sequence[str]) -> list[str]:
    """The other images in the folders that hold these."""
    folders = sorted({path.rpartition("/")[0] for path in paths})
    beside = (f"{folder}/{name}" for folder in folders for name in names_in(folder) if is_image_name(name))
    return sorted(set(beside) - set(paths))
