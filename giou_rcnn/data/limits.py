"""Sizes past which input is refused before it is loaded."""

from pathlib import Path

from giou_rcnn.errors import UserError

MAX_JSON_BYTES = 16 * 2**30  # COCO train2017 is under 0.5 GiB
MAX_TEXT_BYTES = 64 * 2**20  # one VOC XML or split file
MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses


def read_within(path: Path, limit: int) -> bytes:
    size = path.stat().st_size
    if size > limit:
        raise UserError(f"{path}: {size / 2**20:,.0f} MiB is over the limit of {limit / 2**20:,.0f} MiB.")
    return path.read_bytes()
