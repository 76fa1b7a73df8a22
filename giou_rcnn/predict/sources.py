"""Which images `predict` reads, and what each one's drawing is called."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from giou_rcnn.data.locate import IMAGE_SUFFIXES
from giou_rcnn.errors import UserError

DETECTIONS = "detections.json"
DRAWINGS = "drawn"


class ImageFile(NamedTuple):
    path: Path
    drawing: Path  # relative to the output folder


def find_images(sources: Sequence[Path]) -> list[ImageFile]:
    """The named files and the images under the named folders, each once and with a drawing of its own."""
    found: dict[Path, tuple[Path, Path]] = {}
    for source in sources:
        if not source.exists():
            raise UserError(f"There is no file or folder {source}")
        paths = list(_images_under(source)) if source.is_dir() else [source]
        if not paths:
            raise UserError(f"There are no images in {source} (looked for {', '.join(IMAGE_SUFFIXES)})")
        for path in paths:
            name = path.relative_to(source if source.is_dir() else source.parent)
            found.setdefault(path.parent.resolve() / path.name, (path, name))

    # Compared without case, as macOS and Windows do.
    claims: Counter[str] = Counter()
    images = []
    for path, name in found.values():
        wanted = stem = str(DRAWINGS / name.with_suffix(""))
        while claims[stem.casefold()]:
            claims[wanted.casefold()] += 1
            stem = f"{wanted}_{claims[wanted.casefold()]}"
        claims[stem.casefold()] = 1
        images.append(ImageFile(path, Path(f"{stem}.jpg")))
    return images


def _images_under(folder: Path) -> Iterator[Path]:
    """Leaves out what is hidden, and the drawings of earlier predictions."""
    for parent, folders, files in os.walk(folder, onerror=_refuse_folder):
        folders[:] = sorted(
            name for name in folders if name[0] != "." and not (name == DRAWINGS and DETECTIONS in files)
        )
        for name in sorted(files):
            if name[0] != "." and Path(name).suffix[1:].lower() in IMAGE_SUFFIXES:
                yield Path(parent, name)


def _refuse_folder(error: OSError) -> NoReturn:
    raise UserError(f"{error.filename}: cannot be listed: {error.strerror}")
