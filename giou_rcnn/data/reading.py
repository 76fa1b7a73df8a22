"""Tell which format a path holds, read it and check it."""

import os
from pathlib import Path

from giou_rcnn.data.checks import checked
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.formats import FORMATS
from giou_rcnn.data.formats.unread import refuse_by_name
from giou_rcnn.data.formats.yolo_layout import entries_of, read_description, split_named
from giou_rcnn.data.locate import files_in
from giou_rcnn.data.messages import first_few
from giou_rcnn.data.raw_labels import RawLabels, WrongFormat
from giou_rcnn.errors import UserError

_COCO_FIRST = sorted(FORMATS.values(), key=lambda each: each is not FORMATS["coco"])


def read_dataset(
    path: str | os.PathLike[str], images: str | os.PathLike[str] | None = None, *, check_images: bool = True
) -> Dataset:
    """Read labels in any format of `FORMATS`, from a file or from a folder that holds one set of them.

    `images` names the images' folder where it is not a usual one. With `check_images=False` no image
    is looked for, which is enough to score saved detections. Only YOLO's labels always need theirs.
    """
    labels, folder = Path(path).expanduser(), None if images is None else Path(images).expanduser()
    try:
        raw = _read_within(labels, folder) if labels.is_dir() else _read_file(labels, folder)
    except WrongFormat as error:
        refuse_by_name(labels)
        raise UserError(f"{error} Accepted: {', '.join(each.description for each in _COCO_FIRST)}.") from None
    except OSError as error:
        raise UserError(f"{error.filename or path}: {error.strerror}.") from None
    return checked(raw, folder, check_images)


def _read_file(path: Path, images: Path | None) -> RawLabels:
    file, _ = split_named(path)
    if not file.exists():
        raise UserError(f"{path}: no such file or folder.")
    refusals = {}
    for each in FORMATS.values():
        if file.suffix.lower() in each.suffixes:
            try:
                return each.read(path, images)
            except WrongFormat as refusal:  # another format may have the same suffix
                refusals[each] = refusal
    commonest = (
        refusals.get(FORMATS["coco"]) or refusals.get(FORMATS["voc"]) or next(iter(refusals.values()), None)
    )
    raise commonest or WrongFormat(f"{path}: not a format that is read here.")


def _read_within(folder: Path, images: Path | None) -> RawLabels:
    for each in FORMATS.values():
        found = each.find(folder)
        # A folder with both of these is in doubt. Other files beside them are usually made from them.
        rivals = FORMATS["voc"].find(folder) if found and each is FORMATS["coco"] else []
        if len(found + rivals) > 1:
            raise UserError(f"{folder}: holds several sets of labels; name one: {first_few(found + rivals)}.")
        if found:
            return each.read(found[0], images)
    if len(unknown := files_in(folder, ".json")) == 1:
        refuse_by_name(unknown[0])
        return _read_file(unknown[0], images)  # for the message that says what is wrong with it
    nested = [
        each
        for each in sorted(folder.glob("[!.]*/"))[:20] + sorted(folder.glob("images/[!.]*/"))[:20]
        if any(kind.find(each) for kind in FORMATS.values())
    ]
    hint = f" Try {first_few(nested)}." if nested else ""
    raise WrongFormat(f"{folder}: holds no labels in a format that is read here.{hint}")


def _description(name: str) -> Path | None:
    """The data.yaml that is named, or that a named folder would be read from."""
    found = [path := Path(name).expanduser()]
    if path.is_dir():
        found = next(filter(None, (each.find(path) for each in FORMATS.values())), [])
    return (
        found[0]
        if len(found) == 1 and found[0].suffix.lower() in (".yaml", ".yml") and found[0].is_file()
        else None
    )


def with_split(name: str, split: str) -> str:
    """What a data.yaml alone stands for in this role: that split, unless it only has `train`."""
    path = _description(name)
    if path is None or not any(entries_of(read_description(path), other) for other in ("val", "test")):
        return name
    return f"{path}:{split}"


def own_validation(name: str) -> list[str]:
    """The validation split that a data.yaml brings with it, unless that repeats the training split."""
    description = read_description(path) if (path := _description(name)) else {}
    entries = entries_of(description, "val")
    return [f"{path}:val"] if entries and entries != entries_of(description, "train") else []
