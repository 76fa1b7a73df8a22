"""CSV with a row for each box. The header says which column is which."""

import csv
import io
import re
from pathlib import Path

from giou_rcnn.data import limits
from giou_rcnn.data.formats.shapes import Page, Shape, raw_labels_of, read_text, reading
from giou_rcnn.data.identity import is_image_name, parts_of
from giou_rcnn.data.locate import files_in, usual_folders
from giou_rcnn.data.raw_labels import RawLabels, WrongFormat
from giou_rcnn.errors import UserError

# Each column's spellings, in lower case and without punctuation.
_COLUMNS = {
    "file": ("filename", "file", "imagename", "imagepath", "image", "path", "imageid"),
    "class": ("classname", "labelname", "class", "label", "category", "name"),
    "left": ("xmin", "x1", "left", "xtl", "bboxx"),
    "top": ("ymin", "y1", "top", "ytl", "bboxy"),
    "right": ("xmax", "x2", "right", "xbr"),
    "bottom": ("ymax", "y2", "bottom", "ybr"),
    "box width": ("bboxwidth", "boxwidth"),
    "box height": ("bboxheight", "boxheight"),
    "image width": ("imagewidth", "imgwidth"),
    "image height": ("imageheight", "imgheight"),
    "score": ("score", "confidence", "conf"),
    "width": ("width", "w"),  # the image's if the far corner is given, and else the box's
    "height": ("height", "h"),
}
_WITHOUT_HEADER = {"file": 0, "left": 1, "top": 2, "right": 3, "bottom": 4, "class": 5}  # keras-retinanet's


def find(folder: Path) -> list[Path]:
    return files_in(folder, ".csv")


def read(path: Path, images: Path | None) -> RawLabels:
    text = read_text(path, limits.MAX_DETECTIONS_BYTES)
    # A comma may also be a decimal mark, so any other separator that fills the first rows comes first.
    head = text[: 2**14].splitlines()[:12]
    delimiter = next((each for each in ";\t|" if any(line.count(each) >= 5 for line in head)), ",")
    rows = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter)
    pages: dict[str, Page] = {}
    columns = None
    try:
        for row in rows:
            cells, where = [cell.strip() for cell in row], f"{path}, line {rows.line_num}"
            if not any(cells):
                continue
            if header := _columns_of(cells):
                columns = header
                continue
            if columns is None and len(cells) == 6 and is_image_name(parts_of(cells[0])[-1]):
                columns = _WITHOUT_HEADER
            if columns is None and sum(bool(re.fullmatch(r"-?[\d.]+", cell)) for cell in cells) >= 4:
                break  # a row of boxes, and not a title above the header
            if columns:
                with reading(where):
                    _add_row(
                        {key: cells[place] if place < len(cells) else "" for key, place in columns.items()},
                        where,
                        pages,
                    )
    except csv.Error as error:
        raise UserError(f"{path}, line {rows.line_num}: {error}.") from None
    if columns is None:
        raise WrongFormat(f"{path}: no header names the columns filename, class, xmin, ymin, xmax and ymax.")
    folders = usual_folders(path.parent, re.split(r"[_.-]", path.stem))
    raw = raw_labels_of(path, "CSV", [pages[file] for file in sorted(pages)], folders, covers_folder=True)
    if "score" in columns:
        raw.dataset.problems.append("it has a column of scores: these may be detections, not labels")
    return raw


def _columns_of(cells: list[str]) -> dict[str, int] | None:
    words = [re.sub(r"[^a-z0-9]", "", cell.lower()) for cell in cells]
    if "y1" not in words and "ymin" not in words and not {"top", "ytl", "bboxy"} & set(words):
        return None
    found = {
        key: words.index(given[0])
        for key, names in _COLUMNS.items()
        if (given := [name for name in names if name in words])
    }
    for side, corner in ("width", "right"), ("height", "bottom"):
        if side in found:
            found.setdefault(f"image {side}" if corner in found else f"box {side}", found.pop(side))
    has_extent = {"right", "bottom"} <= found.keys() or {"box width", "box height"} <= found.keys()
    return found if has_extent and {"file", "class", "left", "top"} <= found.keys() else None


def _add_row(cells: dict[str, str], where: str, pages: dict[str, Page]) -> None:
    def number(key: str) -> float:
        if re.fullmatch(r"\d{1,3},\d{3}", cells[key]):
            raise ValueError(f"the comma in {cells[key]} could mark thousands or decimals")
        return float(cells[key].replace(",", "."))

    has_box = bool(cells["class"] or cells["left"])  # else the row only lists an image without objects
    if not (cells["file"] if has_box else is_image_name(parts_of(cells["file"])[-1])):
        raise ValueError("it names no image")
    height, width = (round(number(key)) if cells.get(key) else 0 for key in ("image height", "image width"))
    page = pages.setdefault(cells["file"], Page(cells["file"], (height, width), []))
    if has_box:
        x, y = number("left"), number("top")
        sides = (
            (number("right") - x, number("bottom") - y)
            if "right" in cells
            else map(number, ("box width", "box height"))
        )
        page.shapes.append(Shape(cells["class"], [x, y, *sides], where))
