"""Find the pictures that two data sets share, resized and re-saved copies included.

A perceptual hash proposes candidates, and the pixels confirm them: frames of a fixed camera hash alike too.
"""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import imagehash
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.images import read_reduced
from giou_rcnn.data.messages import first_few, tally_of
from giou_rcnn.errors import UserError

_CANDIDATES = 3
_HASH_SIDE, _BANDS = 16, 16  # a copy keeps at least one 16-bit band of its hash
_MOST_CHANGED_BITS = 48
_CROWDED_BAND = 32  # images; past that a band tells nothing, and comparing them all would take too long
_COMPARED_SIDE = 540
_COPY_LEVELS = 14  # the most that resizing and JPEG change any blurred pixel
_NEAR_LEVELS = 4  # on average


class SharedImage(NamedTuple):
    file: str
    other_file: str
    is_copy: bool  # else it only looks much the same

    def __str__(self) -> str:
        return self.file if self.file == self.other_file else f"{self.file} ({self.other_file})"


class _Picture(NamedTuple):
    file: str
    dataset: Dataset
    side: int  # the shorter one
    bits: NDArray[np.uint8]
    sketch: NDArray[np.uint8]  # 4 x 4 means
    boxes: NDArray[np.float64]  # as fractions of the image, each column sorted
    is_blank: bool

    def bands(self) -> list[tuple[int, bytes]]:
        return [(number, band.tobytes()) for number, band in enumerate(self.bits.reshape(_BANDS, -1))]


class _Index:
    def __init__(self, pictures: Sequence[_Picture]) -> None:
        self._pictures, self._by_band = pictures, defaultdict(list)
        for position, picture in enumerate(pictures):
            for band in picture.bands():
                self._by_band[band].append(position)
        self._sketches = KDTree(np.array([picture.sketch for picture in pictures]))

    def candidates(self, picture: _Picture) -> list[_Picture]:
        """Those whose hash is close, the closest first."""
        bands = [self._by_band.get(band, []) for band in picture.bands()]
        found = {position for band in bands if len(band) <= _CROWDED_BAND for position in band}
        if any(len(band) > _CROWDED_BAND for band in bands):
            found.update(self._sketches.query(picture.sketch, _CROWDED_BAND, eps=0.5)[1].tolist())
        ranked = sorted((_distance(picture, self._pictures[position]), position) for position in found)
        return [
            self._pictures[position] for (changed, _), position in ranked if changed <= _MOST_CHANGED_BITS
        ]


def shared_images(dataset: Dataset, others: Sequence[Dataset]) -> list[SharedImage]:
    """At most one entry for each image of `dataset`. Blank images are passed over: they teach nothing."""
    with ThreadPoolExecutor(8) as pool:
        if not (known := [picture for other in others for picture in _pictures(other, pool)]):
            return []
        files, index = {picture.file for picture in known}, _Index(known)

        def look_up(picture: _Picture) -> SharedImage | None:
            if picture.file in files:
                return SharedImage(picture.file, picture.file, True)
            close = index.candidates(picture)[:_CANDIDATES]
            confirmed = filter(None, (_confirm(picture, other) for other in close))
            return max(confirmed, key=attrgetter("is_copy"), default=None)

        return list(filter(None, pool.map(look_up, _pictures(dataset, pool))))


def alike_within(dataset: Dataset) -> list[SharedImage]:
    """Enough pairs to link each image to all its copies and near copies."""
    with ThreadPoolExecutor(8) as pool:
        if not (pictures := _pictures(dataset, pool)):
            return []
    index, copies, pairs = _Index(pictures), DisjointSet(dataset.image_files), []
    for picture in pictures:
        unlinked = (
            each for each in index.candidates(picture) if not copies.connected(picture.file, each.file)
        )
        for pair in filter(None, (_confirm(picture, other) for other in islice(unlinked, _CANDIDATES))):
            pairs.append(pair)
            if pair.is_copy:
                copies.merge(pair.file, pair.other_file)
    return pairs


def _pictures(dataset: Dataset, pool: ThreadPoolExecutor) -> list[_Picture]:
    def describe(image: int) -> _Picture:
        file, (height, width) = dataset.image_files[image], dataset.image_sizes[image].tolist()
        small = _square(file, dataset, 4 * _HASH_SIDE)
        bits = np.packbits(imagehash.phash(small, _HASH_SIDE).hash)
        boxes = np.sort(dataset.boxes[dataset.object_slice(image)] / ([width, height] * 2), axis=0)
        is_blank = not len(boxes) and np.ptp(np.asarray(small), axis=(0, 1)).max() < 4
        sketch = np.asarray(small.reduce(_HASH_SIDE)).ravel()
        return _Picture(file, dataset, min(height, width), bits, sketch, boxes, is_blank)

    return [each for each in pool.map(describe, range(len(dataset.image_files))) if not each.is_blank]


def _square(file: str, dataset: Dataset, side: int) -> Image.Image:
    """The picture without the equal bars of a letterbox, squeezed into a square."""
    pixels = read_reduced(file, max(2 * side, 240), dataset.pixel_range)
    bars = []
    for lines in pixels[..., 1].T, pixels[..., 1]:
        unlike = np.abs(lines[:, :: 1 + lines.shape[1] // 64].astype(int) - lines[0, 0]) > _COPY_LEVELS
        filled = np.flatnonzero(unlike.mean(axis=1) > 0.3)
        first, last = (filled[0], len(lines) - 1 - filled[-1]) if len(filled) else (0, 0)
        is_bar = first > 2 and abs(first - last) <= 1 and not unlike[: first - 2].any()
        bars.append((first + last) / 2 if is_bar else 0)
    (height, width), (left, top) = pixels.shape[:2], bars
    inside = left, top, width - left, height - top
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR, inside)


def _confirm(one: _Picture, other: _Picture) -> SharedImage | None:
    # Equal labels make a copy likely, if a rough one. Without them, look for a small thing that moved.
    labelled_alike = 0 < len(one.boxes) == len(other.boxes) and np.allclose(
        one.boxes, other.boxes, atol=0.005
    )
    side = max(8, min(_COMPARED_SIDE, min(one.side, other.side) // (5 if labelled_alike else 2)))
    first, second = (
        np.asarray(_square(each.file, each.dataset, side).convert("L").filter(ImageFilter.BoxBlur(1)), int)
        for each in (one, other)
    )
    difference = np.abs(first - second)
    if difference.mean() > _NEAR_LEVELS:
        return None
    # Measured against the picture's own contrast, or all dim pictures would be copies.
    limit = _COPY_LEVELS * min(1, np.ptp(first) / 128) * (2 if labelled_alike else 1)
    return SharedImage(one.file, other.file, bool(difference.max() <= limit))


def _distance(one: _Picture, other: _Picture) -> tuple[int, int]:
    return int(np.bitwise_count(one.bits ^ other.bits).sum()), int(
        np.abs(one.sketch.astype(int) - other.sketch).sum()
    )


def check_held_out(dataset: Dataset, others: Sequence[Dataset], role: str) -> list[str]:
    """Refuse copies of the images of `others`, which serve as `role`, and return a line on near copies."""
    shared = shared_images(dataset, others)
    if copies := [each for each in shared if each.is_copy]:
        same_files = any(each.file == each.other_file for each in copies)
        raise UserError(
            f"{dataset.source} has the images of {role} ({len(copies):,} of {len(dataset.image_ids):,}), "
            f"so its scores would be too high: {first_few(copies, 3)}. "
            + "If its own images are in another folder, name that with --val-images. " * same_files
            + "Remove them from one side, or add --allow-leaks to score on them anyway."
        )
    what = f"images of {dataset.source} that are near copies of {role}'s, which may flatter its scores"
    return tally_of(what, shared)
