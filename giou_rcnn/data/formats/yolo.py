"""YOLO txt: a file for each image, and a line for each box, polygon or rotated box, in fractions."""

import codecs
import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import yaml
from numpy.typing import NDArray

from giou_rcnn.data import limits
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.formats import yolo_layout
from giou_rcnn.data.formats.shapes import looks_like, read_text
from giou_rcnn.data.formats.writing import Files, Item, as_line, sheets_of
from giou_rcnn.data.formats.yolo_layout import Layout
from giou_rcnn.data.identity import is_image_name
from giou_rcnn.data.image_checks import probe_all
from giou_rcnn.data.locate import names_in, subfolder
from giou_rcnn.data.masks import NULL, mask_box
from giou_rcnn.data.messages import first_few, tally, tally_of
from giou_rcnn.data.raw_labels import RawLabels, WrongFormat
from giou_rcnn.data.rotation import smallest_rectangles
from giou_rcnn.errors import UserError

LOSES = "crowds", "difficult", "holes", "mask boxes"

_BOX, _QUAD = 5, 9  # numbers on a line
_FIRST_LINE = re.compile(r"\s*\d+(\.0*)?(\s+[-+.\deE]+){4,}\s*$")


def find(folder: Path) -> list[Path]:
    if descriptions := yolo_layout.descriptions_in(folder):
        return descriptions
    places = (
        subfolder(folder, "labels"),
        Path(yolo_layout.swap_folder(str(folder.absolute()), "images", "labels")),
    )
    return [folder] if any(looks_like(_FIRST_LINE, place) for place in places) else []


def read(path: Path, images: Path | None) -> RawLabels:
    file, split = yolo_layout.split_named(path)
    if file.suffix.lower() in (".yaml", ".yml"):
        layout = yolo_layout.of_description(file, split or "train", images)
    elif path.is_dir() or is_image_name(
        read_text(path).strip().partition("\n")[0].strip().rpartition("/")[2]
    ):
        layout = yolo_layout.of_folder(path, images)
    else:
        raise WrongFormat(f"{path}: not a list of images. For YOLO or DOTA labels, name their folder.")
    if not (files := list(layout.folder_of)):
        raise UserError(
            f"{path}: its images are not found, and YOLO's labels need their sizes. "
            "Name their folder with --images."
        )
    headers = probe_all(path, files)
    sizes = np.array([header.upright_size for header in headers], np.int64)
    label_files, strays = _label_files(path, layout, images)
    lines = _Lines(label_files)
    dataset, masks, rotations = _objects(path, lines, layout, sizes)
    dataset.problems.extend(
        tally(
            "images without a txt file, taken to have no objects",
            [not each for each in label_files],
            files.__getitem__,
        )
        + tally_of("txt files passed over, having no image", strays)
    )
    if not layout.names:
        dataset.problems.append(
            "no data.yaml or classes.txt names the classes, so their numbers serve as names"
        )
    return RawLabels(dataset, lines.where, [], masks, rotations=rotations, headers=headers)


def _label_files(source: Path, layout: Layout, images: Path | None) -> tuple[list[str], list[str]]:
    """Each image's txt file or "", and the txt files that belong to none."""
    listings: dict[str, dict[str, str]] = {}

    def in_folder(folder: str) -> dict[str, str]:
        if folder not in listings:
            names = (name for name in names_in(folder) if name[-4:].lower() == ".txt" and name[0] != ".")
            listings[folder] = {name[:-4]: f"{folder}/{name}" for name in names}
        return listings[folder]

    @functools.cache
    def labels_for(folder: str, root: str) -> dict[str, str]:
        places = [yolo_layout.swap_folder(folder, "images", "labels"), folder]
        if images and source.is_dir():
            places[:0] = (
                f"{each.absolute()}{folder[len(root) :]}" for each in (subfolder(source, "labels"), source)
            )
        return next(filter(None, map(in_folder, places)), {})

    found = []
    for file, root in layout.folder_of.items():
        folder, _, name = file.rpartition("/")
        found.append(labels_for(folder, root).get(name.rpartition(".")[0], ""))
    known = (file for listing in listings.values() for file in listing.values())
    strays = sorted(
        file for file in set(known) - set(found) if Path(file).name not in yolo_layout.NAMES_FILES
    )
    return found, strays if source.suffix != ".txt" else []


class _Lines:
    """The numbers of all files in one array, since NumPy is slow on a few at a time."""

    def __init__(self, files: list[str]) -> None:
        self._files = files
        words: list[bytes] = []
        places: list[int] = []
        for image, file in enumerate(files):
            content = (
                limits.read_within(file, limits.MAX_TEXT_BYTES).removeprefix(codecs.BOM_UTF8) if file else b""
            )
            for number, line in enumerate(content.splitlines(), start=1):
                if own := line.split():
                    words += own
                    places += image, number, len(own)
        self.images, self._numbers, self.lengths = np.array(places, np.int64).reshape(-1, 3).T
        self.starts = self.lengths.cumsum() - self.lengths
        self.values = np.fromiter(map(_as_float, words), np.float64, len(words))
        faulty: Any = np.add.reduceat(~np.isfinite(self.values), self.starts) if words else []
        self.refuse(
            faulty, "it holds something other than numbers in UTF-8. If it is KITTI's, convert it to COCO"
        )

    def where(self, row: int) -> str:
        return f"{self._files[self.images[row]]}, line {self._numbers[row]}"

    def refuse(self, flags: Any, cause: str) -> None:
        for row in np.flatnonzero(flags)[:1]:
            raise UserError(f"{self.where(row)}: {cause}.")

    def columns(self, rows: Any, first: int, count: int) -> NDArray[np.float64]:
        return self.values[self.starts[rows, None] + first + np.arange(count)]


def _as_float(word: bytes) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan


def _objects(
    source: Path, lines: _Lines, layout: Layout, sizes: NDArray[np.int64]
) -> tuple[Dataset, list[bytes] | None, Any]:
    lengths, classes = lines.lengths, lines.values[lines.starts]
    is_outline = (lengths > _BOX + 1) & (not layout.has_keypoints)  # a sixth number is a detector's score
    lines.refuse(
        (lengths < _BOX) | (is_outline & (lengths % 2 == 0)),
        "a line is a class, and then a box's four numbers or a polygon's pairs",
    )
    lines.refuse((classes < 0) | (classes % 1 != 0), "its class is not a whole number")
    names = layout.names or {int(each): f"{each:.0f}" for each in np.unique(classes)}
    ids = sorted(names)
    lines.refuse(
        ~np.isin(classes, ids), f"its class is not among the {len(ids)} that are named, which count from 0"
    )
    if len(set(names.values())) < len(names) or not all(names.values()):
        raise UserError(
            f"{source}: class names are empty or repeated: {first_few(list(names.values()), 20)}."
        )
    frames, boxes = sizes[lines.images, ::-1], lines.columns(slice(None), 1, 4)
    lines.refuse(
        boxes.max(axis=1, initial=0) > 2,
        "its numbers look like pixels, but YOLO's are fractions of the image",
    )
    if is_outline.any():
        beyond = np.abs(lines.values - 0.5) > 1.25
        beyond[lines.starts] = False
        lines.refuse(
            is_outline & np.logical_or.reduceat(beyond, lines.starts),
            "a point is far outside the image. If these are keypoints, add `kpt_shape` to the data.yaml",
        )
    boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]]) * np.tile(frames, 2)

    masks, rotations = None, None
    if (rotated := _as_rectangles(lines, frames) if len(lengths) and is_outline.all() else None) is not None:
        boxes, rotations = np.hstack([rotated[:, :2] - rotated[:, 2:4] / 2, rotated[:, 2:4]]), -rotated[:, 4]
    elif is_outline.any():
        masks = [NULL] * len(lengths)
        for row in np.flatnonzero(is_outline).tolist():
            polygon = (
                (lines.columns([row], 1, lengths[row] - 1).reshape(-1, 2) * frames[row]).ravel().tolist()
            )
            masks[row], boxes[row] = msgspec.json.encode([polygon]), mask_box([polygon])

    files = list(layout.folder_of)
    stems = [file[len(root) + 1 :].rpartition(".")[0] for file, root in layout.folder_of.items()]
    dataset = Dataset(
        source=source,
        format="YOLO",
        class_names=[names[each] for each in ids],
        category_ids=list(ids),
        image_ids=stems if len(set(stems)) == len(stems) else files,
        image_files=files,
        image_sizes=sizes,
        image_index=lines.images,
        class_index=np.searchsorted(ids, classes),
        boxes=boxes,
        areas=np.full(len(boxes), np.nan),
        crowd=np.zeros(len(boxes), bool),
        difficult=np.zeros(len(boxes), bool),
        labelled=bool(len(boxes)),
        problems=tally(
            "boxes with a score, which may be detections and not labels", lengths == _BOX + 1, lines.where
        ),
    )
    return dataset, masks, rotations


def _as_rectangles(lines: _Lines, frames: NDArray[np.int64]) -> NDArray[np.float64] | None:
    """Four corners may be a polygon or a rotated box. They are boxes if most are nearly rectangles."""
    if (lines.lengths != _QUAD).any():
        return None
    quads = lines.columns(slice(None), 1, 8).reshape(-1, 4, 2) * frames[:, None]
    (ax, ay), (bx, by) = (quads[:, 2] - quads[:, 0]).T, (quads[:, 3] - quads[:, 1]).T
    boxes = smallest_rectangles(quads)
    return boxes if np.mean(np.abs(ax * by - ay * bx) / 2 >= 0.9 * boxes[:, 2] * boxes[:, 3]) >= 0.8 else None


def write(dataset: Dataset, names: Sequence[str]) -> Files:
    description = {"train": "images", "names": dict(enumerate(dataset.class_names))}
    yield "data.yaml", yaml.safe_dump(description, allow_unicode=True, sort_keys=False).encode()
    for sheet in sheets_of(dataset, names):
        if not all(sheet.size):
            raise UserError(f"{sheet.image} has no size, which YOLO's fractions need.")
        lines = (
            as_line(item.class_index, *(_points(item, sheet.size) / sheet.size[::-1]).ravel())
            for item in sheet.items
        )
        yield f"labels/{sheet.stem}.txt", "".join(lines).encode()


def _points(item: Item, size: tuple[int, int]) -> NDArray[np.float64]:
    if polygons := item.polygons(size):
        # A line holds one outline, so parts are joined by a path that goes there and back.
        first, *others = polygons
        return np.reshape(
            first + [value for part in others for value in first[:2] + part + part[:2]], (-1, 2)
        )
    x, y, width, height = item.box
    return np.reshape(
        [x + width / 2, y + height / 2, width, height] if item.rotated is None else item.corners(), (-1, 2)
    )
