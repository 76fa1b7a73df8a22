"""Detections as a folder of VOC comp4 files, one for each class."""

import re
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from giou_rcnn.data import limits
from giou_rcnn.data.columns import Detections
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.ids import IdIndex
from giou_rcnn.data.messages import first_few
from giou_rcnn.data.pairing import known_positions
from giou_rcnn.errors import UserError
from giou_rcnn.files import atomic_write

_COMP4_NAME = re.compile(r"(?:comp\d.*?_)?det_[^_]+_(.+)")


_UNSAFE_IN_FILE_NAMES = re.compile(r'[%/\\:*?"<>|]')


def write_comp4(folder: Path, detections: Detections, dataset: Dataset) -> None:
    """One file per class, with lines of `image score xmin ymin xmax ymax` in VOC's 1-based pixels."""
    assert detections.boxes is not None
    origins, extents = np.hsplit(detections.boxes, 2)
    numbers = np.c_[detections.scores, origins + 1, origins + extents]
    for category, name in enumerate(dataset.class_names):
        if dataset.labelled and category not in dataset.class_index:
            continue  # it has no AP, and the ground truth's files do not name it
        rows = np.flatnonzero(detections.class_index == category)
        lines = [
            " ".join(map(str, [dataset.image_ids[image], *values])) + "\n"
            for image, values in zip(
                detections.image_index[rows].tolist(), numbers[rows].tolist(), strict=True
            )
        ]
        safe_name = _UNSAFE_IN_FILE_NAMES.sub(lambda found: f"%{ord(found[0]):02X}", name)
        with atomic_write(folder / f"comp4_det_test_{safe_name}.txt") as stream:
            stream.write("".join(lines).encode())


def read_comp4(folder: Path, dataset: Dataset) -> Detections:
    images, classes = IdIndex.of(dataset.image_ids), {name: i for i, name in enumerate(dataset.class_names)}
    files: dict[str, Path] = {}
    for file in sorted(folder.glob("[!.]*.[tT][xX][tT]")):
        named = _COMP4_NAME.fullmatch(file.stem)
        name = unquote(named[1] if named else file.stem)
        if name in files:
            raise UserError(f"both {files[name].name} and {file.name} hold detections of {name!r}")
        if name in classes:
            files[name] = file
        elif named and file.stat().st_size:
            raise UserError(
                f"{file.name} is for class {name!r}; the ground truth has {first_few(list(classes))}"
            )
    if not files:
        raise UserError("no comp4_det_test_CLASS.txt here for any class; the ground truth comes first")
    labelled = [dataset.class_names[index] for index in np.unique(dataset.class_index)]
    if missing := [name for name in labelled if name not in files]:
        raise UserError(f"no file for {first_few(missing)}; a class without detections needs an empty file")

    image_ids, class_index, numbers = [], [], []
    for name, file in files.items():
        limits.check_size(file, limits.MAX_DETECTIONS_BYTES)
        for number, line in enumerate(file.read_text("utf-8-sig", "replace").splitlines(), 1):
            if not (fields := line.strip().rsplit(maxsplit=5)):  # from the right: an id may hold spaces
                continue
            try:
                score, xmin, ymin, xmax, ymax = map(float, fields[1:])
            except ValueError:
                raise UserError(
                    f"{file.name}, line {number}: {line[:80]!r} is not `image score xmin ymin xmax ymax`"
                ) from None
            image_ids.append(fields[0])
            class_index.append(classes[name])
            numbers += [score, xmin - 1, ymin - 1, xmax - (xmin - 1), ymax - (ymin - 1)]
    table = np.array(numbers, np.float64).reshape(-1, 5)
    image_index = known_positions(image_ids, images, "image", dataset.image_ids)
    return Detections(image_index, np.array(class_index, np.int64), table[:, 0].copy(), table[:, 1:].copy())
