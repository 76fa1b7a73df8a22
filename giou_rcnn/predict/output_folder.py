"""What `predict` writes in its output folder, and claiming those names before it starts."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from giou_rcnn.checkpoint.run_folder import RunFolder
from giou_rcnn.errors import UserError
from giou_rcnn.outputs import UNFINISHED, Record, locked
from giou_rcnn.predict.frames import Input
from giou_rcnn.predict.sources import DETECTIONS, DRAWINGS, FRAMES, TABLE
from giou_rcnn.predict.video import is_video


class Wanted(NamedTuple):
    """Besides detections.json."""

    drawings: bool = True
    table: bool = False
    frames: bool = False  # as image files, which labels need


def check_output_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file; --output takes a folder")
    if RunFolder(folder).is_used():
        raise UserError(
            f"{folder} holds a training run. Choose another --output, such as {folder / 'predicted'}"
        )
    if os.path.lexists(folder / DETECTIONS):
        raise UserError(
            f"{folder / DETECTIONS} exists. Choose another --output, or delete the earlier prediction."
        )


@contextmanager
def claimed(record: Record, inputs: Sequence[Input], wanted: Wanted) -> Iterator[None]:
    folder, finished = record.folder, [DETECTIONS, *[TABLE] * wanted.table]
    with locked(folder):
        check_output_folder(folder)
        entries = record.entries()
        drawings = [str(drawing) for each in inputs if wanted.drawings for drawing in each.drawings]
        for name, count in Counter(drawings).most_common(1):
            if count > 1:
                raise UserError(f"A page and an image would both be drawn as {name}. Rename that image.")
        was_interrupted = entries.get(DETECTIONS) == UNFINISHED
        left = [
            name for name in entries if was_interrupted and name.startswith((f"{DRAWINGS}/", f"{FRAMES}/"))
        ]
        replaced = {(folder / name).resolve() for name in drawings + left}
        if own := replaced & {each.file.path.resolve() for each in inputs}:
            raise UserError(f"{own.pop()} is an input. Choose another --output.")
        record.refuse_foreign(drawings)
        has_frames = wanted.frames and any(
            each.header.pages > 1 or is_video(each.file.path) for each in inputs
        )
        record.claim([*finished, *[DRAWINGS] * wanted.drawings, *[FRAMES] * has_frames])
        for path in {folder / name for name in left} - set(record.foreign(left)):
            path.unlink(missing_ok=True)
        yield
        for name in finished:
            record.finish(name)
