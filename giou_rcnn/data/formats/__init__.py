"""The label formats. Each is a module here, with a row in `FORMATS`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.formats import coco, cvat, dota, label_studio, labelme, table, voc, yolo
from giou_rcnn.data.formats.writing import Files
from giou_rcnn.data.raw_labels import RawLabels


class Format(NamedTuple):
    description: str  # for the message that lists what is accepted
    suffixes: tuple[str, ...]  # of the files that `read` takes
    find: Callable[[Path], list[Path]]  # the sets of labels that a folder holds: files or folders
    read: Callable[[Path, Path | None], RawLabels]  # given the labels, and the images' folder if one is named
    write: Callable[[Dataset, Sequence[str]], Files] | None = None  # given the images' new names
    loses: Sequence[str] = ()  # see `what_is_lost`
    image_folder: str = "images"


# The first format that takes a file, or finds labels in a folder, wins.
FORMATS = {
    "label-studio": Format("Label Studio's JSON", (".json",), label_studio.find, label_studio.read),
    "coco": Format("a COCO json", (".json",), coco.find, coco.read, coco.write),
    "labelme": Format(
        "a folder of LabelMe json", (".json",), labelme.find, labelme.read, labelme.write, labelme.LOSES
    ),
    "cvat": Format("CVAT's XML", (".xml",), cvat.find, cvat.read),
    "voc": Format(
        "a Pascal VOC split file or folder",
        (".txt", ".xml"),
        voc.find,
        voc.read,
        voc.write,
        voc.LOSES,
        "JPEGImages",
    ),
    "dota": Format("a folder of DOTA txt", (), dota.find, dota.read, dota.write, dota.LOSES),
    "yolo": Format(
        "a YOLO data.yaml or folder", (".yaml", ".yml", ".txt"), yolo.find, yolo.read, yolo.write, yolo.LOSES
    ),
    "csv": Format("CSV with a row for each box", (".csv", ".tsv"), table.find, table.read),
}
