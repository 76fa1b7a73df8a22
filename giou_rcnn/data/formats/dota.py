"""DOTA txt: a file for each image, with four corners, a class and a `difficult` flag on each line."""

import re
from collections.abc import Sequence
from pathlib import Path

from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.formats.shapes import Page, Shape, looks_like, raw_labels_of, read_text, reading
from giou_rcnn.data.formats.writing import Files, as_line, sheets_of
from giou_rcnn.data.locate import subfolder, usual_folders
from giou_rcnn.data.raw_labels import RawLabels
from giou_rcnn.errors import UserError

LOSES = "crowds", "masks", "empty classes", "spaces"

_LINE = re.compile(r"\s*((?:[-+.\deE]+\s+){8})(\S.*?)(?:\s+([012]))?\s*$")
_NAMED_LINE = re.compile(r"\s*([-+.\deE]+\s+){8}.*[^-+.\deE\s]")
_HEADER = re.compile(r"\s*(imagesource|gsd|acquisition dates?):|\s*$")


def find(folder: Path) -> list[Path]:
    own = subfolder(folder, "labelTxt")
    places = (
        [own]
        if own.is_dir()
        else [each for each in (folder, subfolder(folder, "labels")) if looks_like(_NAMED_LINE, each)]
    )
    return [folder] if folder.name.lower() == "labeltxt" else places[:1]


def read(folder: Path, images: Path | None) -> RawLabels:
    pages = []
    for file in sorted(each for each in folder.rglob("[!.]*.[tT][xX][tT]") if each.name != "classes.txt"):
        shapes = []
        for number, line in enumerate(read_text(file).splitlines(), start=1):
            where = f"{file}, line {number}"
            if found := _LINE.match(line):
                with reading(where):
                    shapes.append(
                        Shape.of_corners(found[2], found[1].split(), where, difficult=found[3] in ("1", "2"))
                    )
            elif not _HEADER.match(line):
                raise UserError(f"{where}: {line[:80]!r} is not `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`.")
        pages.append(Page(file.relative_to(folder).with_suffix(".png").as_posix(), (0, 0), shapes))
    return raw_labels_of(folder, "DOTA", pages, usual_folders(folder, []), covers_folder=True)


def write(dataset: Dataset, names: Sequence[str]) -> Files:
    for sheet in sheets_of(dataset, names):
        lines = (
            as_line(*item.corners(), "-".join(item.name.split()), int(item.difficult)) for item in sheet.items
        )
        yield f"labelTxt/{sheet.stem}.txt", "".join(lines).encode()
