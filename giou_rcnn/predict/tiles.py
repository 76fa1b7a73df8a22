"""Cut a large image into overlapping tiles, and join what was found in them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.masks import Patch
from giou_rcnn.data.rotation import corners_of, extents_of, rectangle_around
from giou_rcnn.errors import UserError
from giou_rcnn.predict.prediction import MaskMaker, Prediction

OVERLAP = 0.2
WEAKEST_PART = 0.5  # of an object's score, for a part of it to shape its box and mask
_LEAST_SIDE, _MOST_TILES = 32, 20_000
_RIM = 0.05  # of a tile's side; a box that ends within it may go on beyond the tile
_AGREEMENT = 0.4  # the IoU of two views of one object, within the area that both tiles see


@dataclass(frozen=True)
class Tiling:
    height: int
    width: int
    overlap: float = OVERLAP

    def __post_init__(self) -> None:
        if min(self.height, self.width) < _LEAST_SIDE:
            raise UserError(
                f"A tile must be at least {_LEAST_SIDE} pixels a side, not {self.width}x{self.height}"
            )
        if not 0.05 <= self.overlap <= 0.9:
            raise UserError(f"The tiles' overlap must be from 0.05 to 0.9, not {self.overlap}")

    def windows(self, height: int, width: int) -> NDArray[np.int64]:
        """(rows, columns, 4): each tile's x1, y1, x2, y2. All have one size, and are evenly spread."""
        tops, lefts = self._starts(height, self.height), self._starts(width, self.width)
        if len(tops) * len(lefts) > _MOST_TILES:
            raise UserError(f"{width}x{height} pixels make over {_MOST_TILES:,} tiles: choose larger ones")
        origins = np.stack(np.meshgrid(lefts, tops), axis=2)
        return np.concatenate(
            [origins, np.add(origins, (min(width, self.width), min(height, self.height)))], 2
        )

    def _starts(self, length: int, side: int) -> NDArray[np.int64]:
        room = max(length - side, 0)
        return (
            np.linspace(0, room, 1 + math.ceil(room / (side * (1 - self.overlap)))).round().astype(np.int64)
        )


def stitched(image: NDArray[np.uint8], windows: NDArray[np.int64], found: Sequence[Prediction]) -> Prediction:
    """`found` has a prediction for each of the `windows`, row by row."""
    views = [_in_image(own, window) for own, window in zip(found, windows.reshape(-1, 4), strict=True)]
    tiles = np.repeat(np.arange(len(views)), [len(own) for own in views])
    rotated = [own.rotated_boxes for own in views if own.rotated_boxes is not None]
    parts = Prediction(
        image,
        np.concatenate([own.boxes for own in views]),
        np.concatenate([own.scores for own in views]),
        np.concatenate([own.classes for own in views]),
        [label for own in views for label in own.labels],
        None if views[0].mask_makers is None else [make for own in views for make in own.mask_makers or ()],
        np.concatenate(rotated) if rotated else None,
    )
    is_cut, is_better_seen = _place_in_tiles(parts.boxes, windows, tiles)
    parts, tiles, is_cut = parts[~is_better_seen], tiles[~is_better_seen], is_cut[~is_better_seen]
    objects, scores = [], []
    for group in _groups(parts, windows, tiles):
        strong = group[parts.scores[group] >= WEAKEST_PART * parts.scores[group[0]]]
        whole = strong[~is_cut[strong]]
        objects.append((group[0], whole[:1] if len(whole) else strong))
        scores.append(
            parts.scores[group[0]] if len(whole) else _shared_score(parts[group], windows, tiles[group])
        )
    joined = replace(_joined(parts, objects), scores=np.array(scores, np.float32))
    return joined[np.argsort(-joined.scores, kind="stable")]


def _shared_score(parts: Prediction, windows: NDArray[np.int64], tiles: NDArray[np.intp]) -> float:
    """A fragment can look like anything, so the tiles vote, each by how much of the object it sees."""
    flat, strong = windows.reshape(-1, 4), parts.boxes[parts.scores >= WEAKEST_PART * parts.scores[0]]
    low, high = strong[:, :2].min(axis=0), strong[:, 2:].max(axis=0)
    seen = (np.minimum(flat[:, 2:], high) - np.maximum(flat[:, :2], low)).clip(min=0).prod(axis=1) ** 2
    return float(parts.scores[0] + seen[tiles] @ parts.scores / max(seen.sum(), 1)) / 2


def _in_image(found: Prediction, window: NDArray[np.int64]) -> Prediction:
    left, top = window[:2].tolist()
    makers, rotated = found.mask_makers, found.rotated_boxes
    return replace(
        found,
        boxes=found.boxes + np.array([left, top] * 2, np.float32),
        mask_makers=makers and [partial(_moved, make, left, top) for make in makers],
        rotated_boxes=None if rotated is None else rotated + np.array([left, top, 0, 0, 0], np.float32),
    )


def _place_in_tiles(
    boxes: NDArray[np.float32], windows: NDArray[np.int64], tiles: NDArray[np.intp]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Whether each box is cut by a seam, and whether the tile beyond that seam sees all of this part too."""
    is_cut, is_better_seen = np.zeros((2, len(boxes)), bool)
    rows, columns = np.divmod(tiles, windows.shape[1])
    for axis, (spans, place) in enumerate([(windows[0, :, 0::2], columns), (windows[:, 0, 1::2], rows)]):
        rim, low, high = _RIM * (spans[0, 1] - spans[0, 0]), boxes[:, axis], boxes[:, axis + 2]
        cut_before = (place > 0) & (low < spans[place, 0] + rim)
        cut_after = (place < len(spans) - 1) & (high > spans[place, 1] - rim)
        is_cut |= cut_before | cut_after
        # By two rims, so that the other tile's box is not itself taken to be cut.
        is_better_seen |= cut_before & (high < spans[place - 1, 1] - 2 * rim)
        is_better_seen |= cut_after & (low > spans[(place + 1) % len(spans), 0] + 2 * rim)
    return is_cut, is_better_seen


def _links(
    parts: Prediction, windows: NDArray[np.int64], tiles: NDArray[np.intp]
) -> Iterator[tuple[float, int, int]]:
    """Pairs from two tiles that seem to be one object, with how sure that is."""
    import shapely

    if parts.rotated_boxes is None:
        shapes = shapely.box(*parts.boxes.T)
    else:
        shapes = shapely.polygons(corners_of(parts.rotated_boxes.astype(np.float64)))
    first, second = shapely.STRtree(shapes).query(shapes)
    could_be = (tiles[first] < tiles[second]) & (parts.classes[first] == parts.classes[second])
    first, second = first[could_be], second[could_be]
    own, other = windows.reshape(-1, 4)[tiles[first]], windows.reshape(-1, 4)[tiles[second]]
    low = np.maximum(own[:, :2], other[:, :2])
    seen_by_both = shapely.box(*low.T, *np.minimum(own[:, 2:], other[:, 2:]).clip(min=low).T)
    one, another = (shapely.intersection(shapes[side], seen_by_both) for side in (first, second))
    shared = shapely.area(shapely.intersection(one, another))
    agreement = shared / (shapely.area(one) + shapely.area(another) - shared).clip(min=1e-9)
    sureness = agreement * np.minimum(parts.scores[first], parts.scores[second])
    return zip(
        *(column[agreement > _AGREEMENT].tolist() for column in (sureness, first, second)), strict=True
    )


def _groups(parts: Prediction, windows: NDArray[np.int64], tiles: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    """The parts of each object, the best first. What one tile told apart stays apart."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    objects = DisjointSet(range(len(parts)))
    for _, first, second in sorted(_links(parts, windows, tiles), reverse=True):
        if {tiles[row] for row in objects.subset(first)}.isdisjoint(
            tiles[row] for row in objects.subset(second)
        ):
            objects.merge(first, second)
    return [np.array(sorted(own, key=lambda row: (-parts.scores[row], row))) for own in objects.subsets()]


def _joined(parts: Prediction, objects: Sequence[tuple[int, NDArray[np.intp]]]) -> Prediction:
    """Each object has the class of its best part, and the shape of those that are named beside it."""
    joined = parts[np.array([best for best, _ in objects], np.intp)]
    for row, (_, shaping) in enumerate(objects):
        if joined.rotated_boxes is None or parts.rotated_boxes is None:
            joined.boxes[row] = *parts.boxes[shaping, :2].min(axis=0), *parts.boxes[shaping, 2:].max(axis=0)
        else:
            own = parts.rotated_boxes[shaping].astype(np.float64)
            box = own[0] if len(own) == 1 else rectangle_around(corners_of(own).reshape(-1, 2))
            x, y, width, height = extents_of(box[None])[0]
            joined.rotated_boxes[row], joined.boxes[row] = box, (x, y, x + width, y + height)
        if joined.mask_makers and parts.mask_makers:
            joined.mask_makers[row] = partial(_united, [parts.mask_makers[each] for each in shaping])
    return joined


def _moved(make: MaskMaker, right: int, down: int) -> Patch:
    left, top, pixels = make()
    return Patch(left + right, top + down, pixels)


def _united(makers: Sequence[MaskMaker]) -> Patch:
    patches = [make() for make in makers]
    starts = np.array([(patch.top, patch.left) for patch in patches])
    ends, origin = starts + np.array([patch.pixels.shape for patch in patches]), starts.min(axis=0)
    pixels = np.zeros(ends.max(axis=0) - origin, bool)
    for patch, (top, left), (bottom, right) in zip(patches, starts - origin, ends - origin, strict=True):
        pixels[top:bottom, left:right] |= patch.pixels
    return Patch(int(origin[1]), int(origin[0]), pixels)
