"""Detections as a folder with a file for each class: VOC's comp4 files, or DOTA's Task 1 files."""

import re
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from giou_rcnn.data import limits
from giou_rcnn.data.columns import Detections
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.identity import is_image_name
from giou_rcnn.data.ids import IdIndex
from giou_rcnn.data.messages import first_few
from giou_rcnn.data.pairing import known_positions
from giou_rcnn.data.rotation import corners_of, extents_of, smallest_rectangles
from giou_rcnn.errors import UserError
from giou_rcnn.files import atomic_write

_NAME = re.compile(r"(?:(?:comp\d.*?_)?det_[^_]+|[Tt]ask1)_(.+)")
_COMP4_LINE, _TASK1_LINE = "image score xmin ymin xmax ymax", "image score x1 y1 x2 y2 x3 y3 x4 y4"
_UNSAFE_IN_FILE_NAMES = re.compile(r'[%/\\:*?"<>|]')


def write_class_files(folder: Path, detections: Detections, dataset: Dataset) -> None:
    """Task 1 files for rotated boxes, and else comp4 files, in VOC's 1-based pixels."""
    assert detections.boxes is not None
    origins, extents = np.hsplit(detections.boxes, 2)
    prefix, numbers = "comp4_det_test", np.c_[detections.scores, origins + 1, origins + extents]
    if detections.rotated_boxes is not None:
        corners = corners_of(detections.rotated_boxes).reshape(-1, 8)
        prefix, numbers = "Task1", np.c_[detections.scores, corners]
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
        with atomic_write(folder / f"{prefix}_{safe_name}.txt") as stream:
            stream.write("".join(lines).encode())


def read_class_files(folder: Path, dataset: Dataset) -> Detections:
    images, classes = IdIndex.of(dataset.image_ids), {name: i for i, name in enumerate(dataset.class_names)}
    files: dict[str, Path] = {}
    for file in sorted(folder.glob("[!.]*.[tT][xX][tT]")):
        named = _NAME.fullmatch(file.stem)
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
        raise UserError(
            "no comp4_det_test_CLASS.txt or Task1_CLASS.txt here for any class; the ground truth comes first"
        )
    labelled = [dataset.class_names[index] for index in np.unique(dataset.class_index)]
    if missing := [name for name in labelled if name not in files]:
        raise UserError(f"no file for {first_few(missing)}; a class without detections needs an empty file")

    is_rotated = any(map(_is_task1, files.values()))
    layout = _TASK1_LINE if is_rotated else _COMP4_LINE
    width = layout.count(" ")
    image_ids, class_index, numbers = [], [], []
    for name, file in files.items():
        limits.check_size(file, limits.MAX_DETECTIONS_BYTES)
        for number, line in enumerate(file.read_text("utf-8-sig", "replace").splitlines(), 1):
            if not (fields := line.strip().rsplit(maxsplit=width)):  # from the right: an id may hold spaces
                continue
            try:
                numbers += [float(fields[place]) for place in range(1, width + 1)]
            except (ValueError, IndexError):
                raise UserError(f"{file.name}, line {number}: {line[:80]!r} is not `{layout}`") from None
            image_ids.append(fields[0])
            class_index.append(classes[name])
    table = np.array(numbers, np.float64).reshape(-1, width)
    stems = {own: own.rpartition(".")[0] for own in set(image_ids) if images[own] < 0 and is_image_name(own)}
    image_index = known_positions(
        [stems.get(own, own) for own in image_ids], images, "image", dataset.image_ids
    )
    columns = image_index, np.array(class_index, np.int64), table[:, 0].copy()
    if is_rotated:
        rotated = smallest_rectangles(corners := table[:, 1:].reshape(-1, 4, 2))
        (x1, y1), (x2, y2) = (corners[:, 2:] - corners[:, :2]).transpose(1, 2, 0)
        if (np.abs(x1 * y2 - y1 * x2) / 2 < 0.7 * rotated[:, 2] * rotated[:, 3]).sum() > len(rotated) / 2:
            raise UserError(f"most of its corners do not go round a box; a line must be `{layout}`")
        return Detections(*columns, extents_of(rotated), rotated_boxes=rotated)
    return Detections(*columns, np.c_[table[:, 1:3] - 1, table[:, 3:] - (table[:, 1:3] - 1)])


def _is_task1(file: Path) -> bool:
    with file.open("rb") as stream:
        first = stream.readline(4096)
    return file.name.lower().startswith("task1_") or bool(re.search(rb"(\s+[-+.\deE]+){9}\s*$", first))


def folder_for(dataset: Dataset, is_rotated: bool) -> str | None:
    """Where a run writes such files, if the data's own tools read them."""
    own, folder = ("DOTA", "task1") if is_rotated else ("VOC", "comp4")
    return folder if dataset.format.startswith(own) else None
