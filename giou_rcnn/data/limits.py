"""Sizes past which input is refused before it is loaded."""

import os
from pathlib import Path

from giou_rcnn.errors import UserError

MAX_JSON_BYTES = 16 * 2**30  # COCO train2017 is under 0.5 GiB
MAX_DETECTIONS_BYTES = 4 * 2**30  # 100 masks for each image of COCO test-dev take 1 GiB
MAX_TEXT_BYTES = 64 * 2**20  # one VOC XML or split file
MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses


def check_size(path: Path | str, limit: int) -> None:
    if (size := os.stat(path).st_size) > limit:  # noqa: PTH116 - a Path for each of 100,000 files is slow
        raise UserError(f"{path}: {size / 2**20:,.0f} MiB is over the limit of {limit / 2**20:,.0f} MiB.")


def read_within(path: Path | str, limit: int) -> bytes:
    check_size(path, limit)
    with open(path, "rb", buffering=0) as stream:  # noqa: PTH123
        return stream.read()
