"""Which files `predict` reads, and what each one's drawing is called."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from giou_rcnn.data.identity import IMAGE_SUFFIXES, is_image_name
from giou_rcnn.errors import UserError
from giou_rcnn.outputs import RECORD, Record
from giou_rcnn.predict.video import VIDEO_SUFFIXES, is_video

DETECTIONS = "detections.json"
DRAWINGS = "drawn"
FRAMES = "frames"
TABLE = "detections.csv"


class SourceFile(NamedTuple):
    path: Path
    drawing: Path  # relative to the output folder


class Sources(NamedTuple):
    files: list[SourceFile]
    others: list[Path]  # in the folders, and passed over


def find_sources(sources: Sequence[Path], *, with_videos: bool = True) -> Sources:
    """The named files and those under the named folders, each once and with a drawing of its own."""
    found: dict[Path, tuple[Path, Path]] = {}
    others: list[Path] = []
    suffixes = IMAGE_SUFFIXES + VIDEO_SUFFIXES * with_videos
    for source in sources:
        if not source.exists():
            raise UserError(f"There is no file or folder {source}")
        paths = [source]
        if source.is_dir():
            within = list(_files_under(source))
            paths = [
                path
                for path in within
                if (is_image_name(path.name) or (with_videos and is_video(path))) and not path.is_dir()
            ]
            others += sorted(set(within) - set(paths))
        if not paths:
            raise UserError(f"There are no images in {source} (looked for {', '.join(suffixes)})")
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
        images.append(SourceFile(path, Path(stem + (".mp4" if is_video(path) else ".jpg"))))
    return Sources(images, others)


def _files_under(folder: Path) -> Iterator[Path]:
    """With the links to folders, which are not followed. Without what is hidden, or our own output."""
    for parent, folders, files in os.walk(folder, onerror=_refuse_folder):
        ours = set(Record(Path(parent), "predict").entries())
        ours |= {name for name in folders if ours and Record(Path(parent, name), "convert").entries()}
        if DETECTIONS in files and RECORD not in files:  # release 4cb9b70 kept no record
            ours = {DRAWINGS}
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in ours)
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (
            Path(parent, name) for name in sorted(files) + links if name[0] != "." and name not in ours
        )


def _refuse_folder(error: OSError) -> NoReturn:
    raise UserError(f"{error.filename}: cannot be listed: {error.strerror}")
