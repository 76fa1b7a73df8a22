"""What most readers share: a page of shapes for each image, in pixels, which becomes `RawLabels`."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from giou_rcnn.data import limits
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.identity import parts_of
from giou_rcnn.data.ids import class_key
from giou_rcnn.data.locate import names_in
from giou_rcnn.data.masks import Patch, decode_mask, encode_mask, mask_box
from giou_rcnn.data.messages import tally_of
from giou_rcnn.data.raw_labels import RawLabels
from giou_rcnn.data.rotation import corners_of, smallest_rectangles
from giou_rcnn.errors import UserError

Points = Sequence[Sequence[float]]

_ELLIPSE_CORNERS = 32


class Shape(NamedTuple):
    name: str
    box: Sequence[float]  # x, y, width, height, before any turn
    where: str  # how the user finds it
    mask: Any = None  # COCO polygons or an RLE
    clockwise: float | None = None  # degrees about the box's centre, for a rotated box
    difficult: bool = False
    group: Any = None  # shapes of one name and group are parts of one object

    @classmethod
    def of_polygon(cls, name: str, points: Points, where: str, **more: Any) -> Self:
        polygons = [np.array(points, float).reshape(-1, 2).ravel().tolist()]
        return cls(name, mask_box(polygons).tolist(), where, polygons, **more)

    @classmethod
    def of_ellipse(
        cls, name: str, centre: Any, radii: Any, clockwise: float, where: str, **more: Any
    ) -> Self:
        """Its box is the true ellipse's, which the polygon only nears."""
        turn = np.exp(1j * np.radians(clockwise))
        steps = np.linspace(0, 2 * np.pi, _ELLIPSE_CORNERS, endpoint=False)
        points = (radii[0] * np.cos(steps) + 1j * radii[1] * np.sin(steps)) * turn + complex(*centre)
        half = np.hypot(
            radii[0] * np.array([turn.real, turn.imag]), radii[1] * np.array([turn.imag, turn.real])
        )
        outline = cls.of_polygon(name, np.column_stack([points.real, points.imag]).tolist(), where, **more)
        return outline._replace(box=[*(centre - half), *(2 * half)])

    @classmethod
    def of_corners(cls, name: str, points: Any, where: str, **more: Any) -> Self:
        """A rotated box."""
        x, y, width, height, degrees = smallest_rectangles(np.array(points, float).reshape(1, 4, 2))[
            0
        ].tolist()
        return cls(name, [x - width / 2, y - height / 2, width, height], where, None, -degrees, **more)

    @classmethod
    def of_patch(cls, name: str, patch: Patch, size: tuple[int, int], where: str, **more: Any) -> Self:
        left, top, pixels = patch
        inside = pixels[max(-top, 0) : max(size[0] - top, 0), max(-left, 0) : max(size[1] - left, 0)]
        mask = Patch(max(left, 0), max(top, 0), inside).encoded(*size)
        return cls(name, mask_box(mask).tolist(), where, mask, **more)


class Page(NamedTuple):
    file: str
    size: tuple[int, int]  # height and width, or 0
    shapes: list[Shape]
    other_name: str = ""


@contextmanager
def reading(where: str) -> Iterator[None]:
    """Name the record that is malformed."""
    try:
        yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{where}: lacks {error}.") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise UserError(f"{where}: cannot be read: {error}.") from None


def read_text(path: Path, limit: int = limits.MAX_TEXT_BYTES) -> str:
    try:
        return limits.read_within(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text: {error}") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, limits.MAX_JSON_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON in UTF-8: {error}") from None


def mentions(path: Path, *words: str) -> bool:
    """Whether one of these is near either end of a file, which tells its format without parsing it."""
    with path.open("rb") as stream:
        ends = stream.read(2**16)
        stream.seek(max(0, path.stat().st_size - 2**16))
        ends += stream.read()
    return any(word.encode() in ends for word in words)


def _joined(parts: list[Shape], size: tuple[int, int]) -> Shape:
    if len(parts) == 1:
        return parts[0]
    outlines = corners_of(np.array([_as_rotated(part) for part in parts]))
    box = mask_box([outlines.ravel()]).tolist()
    masks = [part.mask or [outline.ravel().tolist()] for part, outline in zip(parts, outlines, strict=True)]
    mask: Any = [polygon for each in masks for polygon in each] if any(part.mask for part in parts) else None
    if any(isinstance(each, dict) for each in masks):
        mask = encode_mask(np.any([decode_mask(each, *size) for each in masks], axis=0))
    return parts[0]._replace(box=box, mask=mask, clockwise=None)


def _as_rotated(shape: Shape) -> list[float]:
    x, y, width, height = shape.box
    return [x + width / 2, y + height / 2, width, height, -(shape.clockwise or 0)]


def raw_labels_of(
    source: Path,
    format_name: str,
    pages: Sequence[Page],
    folders: Sequence[Path],
    *,
    listed_classes: Sequence[str] = (),
    passed_over: Mapping[str, Sequence[str]] | None = None,
    covers_folder: bool = False,
) -> RawLabels:
    """`passed_over` names what was not read, under the reason."""
    shapes, owners, grouped = [], [], []
    for index, page in enumerate(pages):
        groups = defaultdict(list)
        for place, shape in enumerate(page.shapes):
            if not shape.name.strip():
                raise UserError(f"{source}: {shape.where.removeprefix(f'{source}, ')} has no class.")
            groups[place if shape.group is None else (shape.name, shape.group)].append(shape)
        shapes += [_joined(parts, page.size) for parts in groups.values()]
        grouped += [parts[0].where for parts in groups.values() if len(parts) > 1 and not parts[0].mask]
        owners += [index] * len(groups)
    names = list(
        dict.fromkeys([*map(class_key, listed_classes), *sorted({class_key(each.name) for each in shapes})])
    )
    position = {name: index for index, name in enumerate(names)}
    files = [page.file for page in pages]
    stems = ["/".join(parts_of(file)).rpartition(".")[0] or file for file in files]
    dataset = Dataset(
        source=source,
        format=format_name,
        class_names=names,
        category_ids=list(range(1, len(names) + 1)),
        image_ids=stems if len(set(stems)) == len(stems) else files,
        image_files=files,
        image_sizes=np.array([page.size for page in pages], np.int64).reshape(-1, 2),
        image_index=np.array(owners, np.int64),
        class_index=np.array([position[class_key(each.name)] for each in shapes], np.int64),
        boxes=np.array([each.box for each in shapes], np.float64).reshape(-1, 4),
        areas=np.full(len(shapes), np.nan),
        crowd=np.zeros(len(shapes), bool),
        difficult=np.array([each.difficult for each in shapes], bool),
        problems=[line for what, items in (passed_over or {}).items() for line in tally_of(what, items)],
    )
    dataset.problems.extend(tally_of("boxes joined with the others of their group", grouped))
    is_rotated = any(each.clockwise is not None for each in shapes)
    return RawLabels(
        dataset,
        lambda row: shapes[row].where,
        folders,
        [msgspec.json.encode(each.mask) for each in shapes],
        [page.other_name or page.file for page in pages],
        rotations=np.array([each.clockwise or 0 for each in shapes], float) if is_rotated else None,
        covers_folder=covers_folder,
    )


def looks_like(line: re.Pattern[str], folder: Path) -> bool:
    """Whether some of a folder's first txt files have such a line near their start."""
    names = (name for name in names_in(folder) if name.lower().endswith(".txt") and name[0] != ".")
    heads = (
        path.read_text("utf-8-sig", "replace").splitlines()[:4]
        for name in itertools.islice(names, 500)
        if (path := folder / name).stat().st_size < 2**22
    )
    return any(line.match(each) for head in heads for each in head)
