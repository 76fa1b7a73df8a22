"""Tell which format a path holds, read it and check it."""

import os
from pathlib import Path

from giou_rcnn.data.checks import checked
from giou_rcnn.data.coco import read_coco
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.draft import Draft
from giou_rcnn.data.locate import files_in, subfolder
from giou_rcnn.data.messages import ACCEPTED, first_few
from giou_rcnn.data.voc import read_voc_files, read_voc_split
from giou_rcnn.errors import UserError


def read_dataset(
    path: str | os.PathLike[str], images: str | os.PathLike[str] | None = None, *, check_images: bool = True
) -> Dataset:
    """Read a COCO json, a VOC split file, a folder of VOC XML, or a folder that holds one of these.

    `images` names the images' folder where it is not a usual one. With `check_images=False` no image
    is looked for, which is enough to score saved detections.
    """
    try:
        draft = _read(Path(path).expanduser())
    except OSError as error:
        raise UserError(f"{error.filename or path}: {error.strerror}.") from None
    return checked(draft, None if images is None else Path(images).expanduser(), check_images)


def _read(path: Path) -> Draft:
    if not path.exists():
        raise UserError(f"{path}: no such file or folder.")
    if path.is_dir():
        path = _labels_within(path)
    if path.is_dir():
        return read_voc_files(path, files_in(path, ".xml"))
    match path.suffix.lower():
        case ".json":
            return read_coco(path)
        case ".txt":
            return read_voc_split(path)
        case ".xml":
            return read_voc_files(path, [path])
    raise UserError(f"{path}: not a format that is read here. {ACCEPTED}")


def _labels_within(folder: Path) -> Path:
    annotations = subfolder(folder, "annotations")
    splits = files_in(folder / "ImageSets" / "Main", ".txt")
    xml_folders = [each for each in (folder, annotations) if files_in(each, ".xml")]
    found = [*files_in(folder, ".json"), *files_in(annotations, ".json"), *(splits or xml_folders)]
    if not found:
        nested = sorted(each.parent for pattern in ("*/*.json", "*/*.xml") for each in folder.glob(pattern))
        hint = f" Try {first_few(list(dict.fromkeys(nested)))}." if nested else ""
        raise UserError(f"{folder}: holds no labels in a format that is read here.{hint} {ACCEPTED}")
    if len(found) > 1:
        raise UserError(f"{folder}: holds several sets of labels; name one: {first_few(found)}. {ACCEPTED}")
    return found[0]
