"""Read Pascal VOC XML, listed by a split file or lying in a folder."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from giou_rcnn.data import limits
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.formats.shapes import read_text
from giou_rcnn.data.formats.writing import Files, as_line, sheets_of
from giou_rcnn.data.locate import files_in, subfolder, usual_folders
from giou_rcnn.data.messages import first_few
from giou_rcnn.data.raw_labels import RawLabels, WrongFormat
from giou_rcnn.errors import UserError
from giou_rcnn.files import as_text

VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable"),
    *("dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_CORNER_TAGS, _ROTATED_TAGS = ("xmin", "ymin", "xmax", "ymax"), ("cx", "cy", "w", "h", "angle")
LOSES = "crowds", "masks", "empty classes"
_FLAGS = {"": False, "unspecified": False, "false": False, "no": False, "true": True, "yes": True}


class _Object(NamedTuple):
    name: str
    corners: list[float]
    difficult: bool
    clockwise: float | None = None


class _Page(NamedTuple):
    """One XML file."""

    filename: str = ""
    folder: str = ""
    size: tuple[int, int] = (0, 0)
    objects: Sequence[_Object] = ()


def find(folder: Path) -> list[Path]:
    places = folder, subfolder(folder, "annotations")
    xml_folders = [each for each in places if _xml_files(each, each.name.lower() == "annotations")]
    return files_in(folder / "ImageSets" / "Main", ".txt") or xml_folders


def read(path: Path, images: Path | None) -> RawLabels:
    """A split file, a folder of XML files, or one of those."""
    if path.is_file() and path.suffix.lower() == ".txt":
        return _read_split(path)
    if not path.is_dir():
        return _raw_labels(path, path.parent, [path.stem], [path])
    by_id = _xml_files(path, with_subfolders=path.name.lower() == "annotations")
    return _raw_labels(path, path, list(by_id), list(by_id.values()))


def _read_split(path: Path) -> RawLabels:
    text = read_text(path)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    near = path.absolute().parents[:3]
    devkit = next((folder.parent for folder in near if folder.name.lower() == "imagesets"), None)
    roots = [devkit] if devkit else near[:2]
    places = [*(subfolder(root, "Annotations") for root in roots), near[0]]
    folder = next((place for place in places if _xml_files(place, place in places[:-1])), places[0])
    by_id = _xml_files(folder, folder in places[:-1])
    if not by_id and not devkit:
        raise WrongFormat(f"{path}: not a VOC split file, as no XML files are near it.")

    def image_id(line: str) -> str:
        """A line is an id, an id with a per-class split's flag, a file's name, or a path."""
        name = PureWindowsPath(re.sub(r"\s+(-1|0|1)$", "", line))
        for start in range(len(name.parts)):  # the longest tail first
            tail = "/".join(name.parts[start:])
            if found := [form for form in (tail, tail.removesuffix(name.suffix)) if form in by_id]:
                return found[0]
        return line

    ids = [line if line in by_id else image_id(line) for line in lines]
    missing = [each for each in ids if each not in by_id]
    if not missing:
        return _raw_labels(path, folder, ids, [by_id[each] for each in ids])
    # From 2008 the test labels are withheld, yet the download has XML files for other tasks.
    withheld = path.stem == "test" and (_year(folder.parent.name) or 0) > 2007
    if devkit and (withheld or len(missing) == len(ids)):
        return _raw_labels(path, folder, ids, None)
    raise UserError(
        f"{path}: {len(missing):,} of {len(ids):,} ids have no XML file in {folder}: "
        f"{first_few(missing, name=repr)}. An image without objects needs an XML file too."
    )


def _xml_files(folder: Path, with_subfolders: bool) -> dict[str, Path]:
    """By id, which is the path within the folder."""
    folders = [folder, *sorted(folder.glob("[!.]*/**/"))] if with_subfolders else [folder]
    files = [file for each in folders for file in files_in(each, ".xml")]
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files}


def _raw_labels(source: Path, folder: Path, ids: list[str], files: Sequence[Path] | None) -> RawLabels:
    pages = [_Page()] * len(ids) if files is None else [_read_page(file) for file in files]
    objects = [each for page in pages for each in page.objects]
    image_index = np.repeat(np.arange(len(pages)), [len(page.objects) for page in pages])

    stated_folders = {page.folder for page in pages}
    year = _year(folder.absolute().parent.name)
    if year is None and len(stated_folders) == 1:
        year = _year(stated_folders.pop())
    names = {each.name for each in objects}
    is_standard = (year or files is None) and names <= set(VOC_CLASSES)
    class_names = list(VOC_CLASSES) if is_standard else sorted(names)
    position = {name: index for index, name in enumerate(class_names)}

    corners = np.array([each.corners for each in objects], dtype=np.float64).reshape(-1, 4)
    boxes = np.hstack([corners[:, :2] - 1, corners[:, 2:] - corners[:, :2] + 1])

    def name_object(row: int) -> str:
        image = image_index[row]
        return f"object {row - np.searchsorted(image_index, image) + 1} of {ids[image]}.xml"

    dataset = Dataset(
        source=source,
        format=f"VOC{year or ''}",
        class_names=class_names,
        category_ids=list(range(1, len(class_names) + 1)),
        image_ids=list(ids),
        # The id comes first, as <filename> is often left over from before a renaming.
        image_files=[
            page.filename if PureWindowsPath(page.filename).stem == each else f"{each}.jpg"
            for each, page in zip(ids, pages, strict=True)
        ],
        image_sizes=np.array([page.size for page in pages], dtype=np.int64).reshape(-1, 2),
        image_index=image_index,
        class_index=np.array([position[each.name] for each in objects], dtype=np.int64),
        boxes=boxes,
        areas=boxes[:, 2] * boxes[:, 3],
        crowd=np.zeros(len(objects), dtype=bool),
        difficult=np.array([each.difficult for each in objects], dtype=bool),
        labelled=files is not None,
        protocol="voc07" if year == 2007 else "voc",
    )
    folders = usual_folders(folder, [folder.name, source.stem])
    turns = [each.clockwise for each in objects]
    other_names = [page.filename for page in pages]
    return RawLabels(
        dataset,
        name_object,
        folders,
        other_image_names=other_names,
        rotations=np.array([turn or 0 for turn in turns])
        if any(turn is not None for turn in turns)
        else None,
        inclusive_corners=True,
        covers_folder=source.is_dir(),
    )


def _year(folder_name: str) -> int | None:
    match = re.search(r"VOC[ _-]?(20\d\d)", folder_name, re.IGNORECASE)
    return int(match[1]) if match else None


def _read_page(path: Path) -> _Page:
    text = limits.read_within(path, limits.MAX_TEXT_BYTES)
    try:
        root = ElementTree.fromstring(text.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path}: not valid XML: {error}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]  # a namespace would hide every field
    if root.tag != "annotation":
        raise WrongFormat(f"{path}: not VOC XML, as its root is <{root.tag}>, not <annotation>.")
    objects: list[_Object] = []
    record = "<size>"
    try:
        height, width = (_side(root.find("size"), tag) for tag in ("height", "width"))
        for number, element in enumerate(root.findall("object") or root.findall("objects/object"), 1):
            record = f"object {number}"
            objects.append(_read_object(element))
    except ValueError as error:
        raise UserError(f"{path}: {record}: {error}.") from None
    return _Page(_text(root, "filename"), _text(root, "folder"), (height, width), objects)


def _read_object(element: ElementTree.Element) -> _Object:
    name, box = _text(element, "name"), element.find("bndbox")
    rotated = element.find("robndbox")
    if not name or (box is None and rotated is None):
        raise ValueError(f"has no {'<bndbox>' if name else '<name>'}")
    flag = _text(element, "difficult").lower()
    difficult = _FLAGS[flag] if flag in _FLAGS else _number(element, "difficult") != 0
    if rotated is not None:  # roLabelImg's, in plain pixels and radians
        x, y, width, height, angle = (_number(rotated, tag) for tag in _ROTATED_TAGS)
        corners = [x - width / 2 + 1, y - height / 2 + 1, x + width / 2, y + height / 2]
        return _Object(name, corners, difficult, math.degrees(angle))
    assert box is not None
    return _Object(name, [_number(box, tag) for tag in _CORNER_TAGS], difficult)


def _side(size: ElementTree.Element | None, tag: str) -> int:
    if size is None or not _text(size, tag):
        return 0
    value = _number(size, tag)
    if math.isnan(value) or not 0 <= value <= limits.MAX_PIXELS:
        raise ValueError(f"<{tag}> is {value:g}")
    return round(value)


def _number(element: ElementTree.Element, tag: str) -> float:
    text = _text(element, tag)
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"<{tag}> is {text!r}, not a number" if text else f"has no <{tag}>") from None


def _text(element: ElementTree.Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def write(dataset: Dataset, names: Sequence[str]) -> Files:
    def add(parent: ElementTree.Element, tag: str, children: Mapping[str, Any]) -> ElementTree.Element:
        element = ElementTree.SubElement(parent, tag)
        for child, value in children.items():
            # XML has no way to hold control characters.
            ElementTree.SubElement(element, child).text = re.sub(
                r"[\x00-\x08\x0b-\x1f]", "?", as_line(value)[:-1]
            )
        return element

    for sheet in sheets_of(dataset, names):
        root = add(
            ElementTree.Element(""), "annotation", {"filename": as_text(sheet.image.rpartition("/")[2])}
        )
        add(root, "size", {"width": sheet.size[1], "height": sheet.size[0], "depth": 3})
        for item in sheet.items:
            element = add(root, "object", {"name": item.name, "difficult": int(item.difficult)})
            x, y, width, height = item.box
            add(
                element, "bndbox", dict(zip(_CORNER_TAGS, (x + 1, y + 1, x + width, y + height), strict=True))
            )
            if item.rotated is not None:
                values = *item.rotated[:4], math.radians(-item.rotated[4]) % math.pi
                add(element, "robndbox", dict(zip(_ROTATED_TAGS, values, strict=True)))
        ElementTree.indent(root)
        yield f"Annotations/{sheet.stem}.xml", ElementTree.tostring(root, "utf-8")
