"""Tell which format a path holds, read it and check it."""

import os
from pathlib import Path

from giou_rcnn.data.checks import checked
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.formats import FORMATS
from giou_rcnn.data.messages import first_few
from giou_rcnn.data.raw_labels import RawLabels, WrongFormat
from giou_rcnn.errors import UserError


def read_dataset(
    path: str | os.PathLike[str], images: str | os.PathLike[str] | None = None, *, check_images: bool = True
) -> Dataset:
    """Read a COCO json, a VOC split file, a folder of VOC XML, or a folder that holds one of these.

    `images` names the images' folder where it is not a usual one. With `check_images=False` no image
    is looked for, which is enough to score saved detections.
    """
    try:
        raw = _read(Path(path).expanduser())
    except WrongFormat as error:
        accepted = ", ".join(each.description for each in FORMATS)
        raise UserError(f"{error} Accepted: {accepted}. Most labelling tools export COCO or VOC.") from None
    except OSError as error:
        raise UserError(f"{error.filename or path}: {error.strerror}.") from None
    return checked(raw, None if images is None else Path(images).expanduser(), check_images)


def _read(path: Path) -> RawLabels:
    if not path.exists():
        raise UserError(f"{path}: no such file or folder.")
    if path.is_dir():
        return _read_within(path)
    refusals = []
    for each in FORMATS:
        if path.suffix.lower() in each.suffixes:
            try:
                return each.read(path)
            except WrongFormat as refusal:  # another format may have the same suffix
                refusals.append(refusal)
    raise refusals[0] if refusals else WrongFormat(f"{path}: not a format that is read here.")


def _read_within(folder: Path) -> RawLabels:
    found = {path: each for each in FORMATS for path in each.find(folder)}
    if not found:
        nested = sorted(each.parent for pattern in ("*/*.json", "*/*.xml") for each in folder.glob(pattern))
        hint = f" Try {first_few(list(dict.fromkeys(nested)))}." if nested else ""
        raise WrongFormat(f"{folder}: holds no labels in a format that is read here.{hint}")
    if len(found) > 1:
        raise UserError(f"{folder}: holds several sets of labels; name one: {first_few(list(found))}.")
    [(path, its_format)] = found.items()
    return its_format.read(path)
