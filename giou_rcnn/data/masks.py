"""Instance masks, checked once and kept as JSON text, which takes a fifth of the memory of lists."""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

NO_MASK, POLYGONS, RLE = range(3)

Text = bytes | msgspec.Raw
NULL = b"null"
_FIRST_CORNER = re.compile(rb"\s*\[\s*\[([^,]+),([^,]+),")
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class _Rle(msgspec.Struct):
    size: tuple[_Count, _Count]
    counts: str | list[_Count]


_decode_polygons = msgspec.json.Decoder(list[list[float]] | None).decode
_decode_other = msgspec.json.Decoder(_Rle | list[Any] | str | None, strict=False).decode


class PackedMasks(Sequence[Any]):
    """Masks in one buffer, decoded on access. Loader workers share it without copying."""

    def __init__(self, texts: Sequence[Text], kinds: NDArray[np.int8]) -> None:
        self.kinds = kinds
        self.buffer = b"".join(texts)
        self._offsets = np.cumsum([0, *map(len, texts)])

    def text_of(self, rows: NDArray[np.bool_]) -> bytes:
        if rows.all():
            return self.buffer
        return b"".join(
            self.buffer[self._offsets[row] : self._offsets[row + 1]] for row in np.flatnonzero(rows)
        )

    def __len__(self) -> int:
        return len(self.kinds)

    def __getitem__(self, index: int | slice) -> Any:
        row = range(len(self))[index]
        if isinstance(row, range):
            return [self[each] for each in row]
        return msgspec.json.decode(self.buffer[self._offsets[row] : self._offsets[row + 1]])


def kind_of(mask: Any) -> int:
    return NO_MASK if mask is None else RLE if isinstance(mask, dict) else POLYGONS


def clean_mask(text: Text) -> tuple[Text, int, bool]:
    """A COCO `segmentation` as valid polygons, a compressed RLE or null; its kind; whether any was lost."""
    try:
        polygons = _decode_polygons(text)
    except msgspec.ValidationError:
        return _clean_other(text)
    if not polygons:
        return NULL, NO_MASK, False
    valid = [polygon for polygon in polygons if len(polygon) >= 6 and len(polygon) % 2 == 0]
    if len(valid) == len(polygons):
        return text, POLYGONS, False
    lost = sum(map(len, valid)) < sum(map(len, polygons))
    return (msgspec.json.encode(valid), POLYGONS, lost) if valid else (NULL, NO_MASK, lost)


def _clean_other(text: Text) -> tuple[Text, int, bool]:
    """An RLE, or polygons as scripts write them: not wrapped in a list, as (x, y) pairs, as strings."""
    try:
        value = _decode_other(text)
        if isinstance(value, _Rle):
            return msgspec.json.encode(_compressed(value)), RLE, False
        if not value:
            return NULL, NO_MASK, False
        parts = value if isinstance(value[0], list) else [value]
        polygons = [np.array(part, dtype=float).ravel() for part in parts]
    except (ValueError, TypeError):
        return NULL, NO_MASK, True
    finite = [polygon.tolist() for polygon in polygons if np.isfinite(polygon).all()]
    cleaned, kind, lost = clean_mask(msgspec.json.encode(finite))
    return cleaned, kind, lost or len(finite) < len(polygons)


def _compressed(rle: _Rle) -> dict[str, Any]:
    # pycocotools trusts the runs, and returns uninitialised memory where they fall short.
    height, width = rle.size
    if isinstance(rle.counts, str):
        from giou_rcnn.data.run_lengths import Runs  # numba takes a while to load

        covered = int(Runs([rle.counts]).pixels[0])
    else:
        covered = sum(rle.counts)
    if covered != height * width or not rle.counts:
        raise ValueError("the runs do not cover the mask")
    if isinstance(rle.counts, str):
        return {"size": rle.size, "counts": rle.counts}
    packed = coco_mask.frPyObjects({"size": rle.size, "counts": rle.counts}, height, width)
    return {"size": rle.size, "counts": packed["counts"].decode()}


def encode_mask(pixels: NDArray[Any]) -> dict[str, Any]:
    """A (height, width) mask as a compressed RLE that JSON can hold."""
    encoded = coco_mask.encode(np.asfortranarray(pixels, bool).view(np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def mask_box(mask: Any) -> NDArray[np.float64]:
    """The (x, y, width, height) around a mask."""
    if isinstance(mask, dict):
        return coco_mask.toBbox(mask)
    xs, ys = ([value for polygon in mask for value in polygon[axis::2]] for axis in (0, 1))
    if math.isnan(sum(xs) + sum(ys)):  # which `min` would pass over
        return np.full(4, np.nan)
    return np.array([left := min(xs), top := min(ys), max(xs) - left, max(ys) - top], np.float64)


def outer_points(mask: Any) -> NDArray[np.float64]:
    """(x, y) points with the same convex hull as the mask."""
    if not isinstance(mask, dict):
        return np.concatenate(mask).reshape(-1, 2)
    from giou_rcnn.data.run_lengths import sample_mask

    x, y, width, height = mask_box(mask).astype(int).tolist()
    pixels = sample_mask(mask, np.arange(y, y + height), np.arange(x, x + width))
    rows, columns = np.nonzero(np.diff(pixels, axis=1, prepend=False, append=False))
    return np.column_stack([np.r_[columns, columns] + x, np.r_[rows, rows + 1] + y]).astype(np.float64)


def mask_area(mask: Any) -> float:
    """As COCO states it: an RLE's pixels, or the polygons' geometric area."""
    if isinstance(mask, dict):
        return float(coco_mask.area(mask))
    area = 0.0
    for polygon in mask:
        xs, ys = polygon[0::2], polygon[1::2]
        area += abs(sum(xs[i - 1] * ys[i] - xs[i] * ys[i - 1] for i in range(len(xs)))) / 2
    return area


def first_corner(text: Text) -> tuple[float, float]:
    """Of polygons, without decoding the rest. NaN for an RLE."""
    found = _FIRST_CORNER.match(text)
    return (float(found[1]), float(found[2])) if found else (np.nan, np.nan)


class Patch(NamedTuple):
    """The part of an image's mask that can hold any of the object."""

    left: int
    top: int
    pixels: NDArray[np.bool_]

    def encoded(self, height: int, width: int) -> dict[str, Any]:
        """As `encode_mask` gives for the whole mask."""
        columns, rows = np.nonzero(np.diff(self.pixels.T, axis=1, prepend=False, append=False))
        edges, times = np.unique((columns + self.left) * height + rows + self.top, return_counts=True)
        runs = np.diff(
            edges[times == 1], prepend=0, append=height * width
        )  # a run may go on in the next column
        counts = (runs if runs[-1] else runs[:-1]).tolist()
        packed = coco_mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)
        return {"size": [height, width], "counts": packed["counts"].decode()}


def decode_mask(mask: Any, height: int, width: int) -> NDArray[np.bool_]:
    rle = coco_mask.merge(coco_mask.frPyObjects(mask, height, width)) if isinstance(mask, list) else mask
    return coco_mask.decode(rle).astype(bool)
