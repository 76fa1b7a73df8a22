"""The label formats. Each is a module here, with a row in `FORMATS`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from giou_rcnn.data.formats import coco, voc
from giou_rcnn.data.raw_labels import RawLabels


class Format(NamedTuple):
    description: str  # for the message that lists what is accepted
    suffixes: tuple[str, ...]  # of the files that `read` takes
    find: Callable[[Path], list[Path]]  # the sets of labels that a folder holds: files or folders
    read: Callable[[Path], RawLabels]


FORMATS = (
    Format("a COCO json (with images, annotations and categories)", (".json",), coco.find, coco.read),
    Format(
        "a Pascal VOC split file (ImageSets/Main/train.txt), or a folder of VOC XML files",
        (".txt", ".xml"),
        voc.find,
        voc.read,
    ),
)
