"""Split the training labels in two, and store both parts with the run."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from detectron2.config import CfgNode

from giou_rcnn.checkpoint.run_folder import SPLIT
from giou_rcnn.data import Dataset
from giou_rcnn.data.class_choice import refuse_unknown_classes, with_chosen_classes
from giou_rcnn.data.formats.coco import as_coco
from giou_rcnn.data.leaks import shared_images
from giou_rcnn.data.split import choose_held_out, joined
from giou_rcnn.engine.lineage import ancestors, data_of
from giou_rcnn.errors import UserError
from giou_rcnn.files import as_json, as_text
from giou_rcnn.loading.job_data import JobData
from giou_rcnn.outputs import Record

logger = logging.getLogger(__name__)

DEFAULT_SHARE = 0.2
_SIDES = f"{SPLIT}/sides.json"


class Sides(msgspec.Struct):
    labels: list[str]
    share: float
    digest: str
    held_out: dict[str, bool]  # by the SHA-256 of an image's file, and by its path


def stored_sides(folder: Path) -> Sides | None:
    try:
        return msgspec.json.decode((folder / _SIDES).read_bytes(), type=Sides)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except msgspec.DecodeError as error:
        raise UserError(f"{folder / _SIDES} is damaged: {error}") from None


class Split:
    def __init__(
        self, cfg: CfgNode, datasets: Sequence[Dataset], share: float, parent: Path, begun: Sides | None
    ) -> None:
        """`parent` holds earlier runs, and `begun` is the split of a run that is being resumed."""
        refuse_unknown_classes(cfg.GIOU.CLASSES, datasets)
        self._whole = whole = with_chosen_classes(joined(datasets), cfg.GIOU.CLASSES)
        for problem in (problem for each in datasets for problem in each.problems):
            logger.warning("%s", problem)
        labels, digest = (
            list(map(as_text, cfg.DATASETS.TRAIN)),
            JobData(list(whole.class_names), [whole], {}).digest,
        )
        if begun and (begun.digest, begun.share) != (digest, share):
            raise UserError(
                "The labels, --classes or the share in --val are not those that this began with. "
                "Leave them out to go on with the stored ones, or start in another folder."
            )
        runs = [] if begun else list(ancestors(cfg.MODEL.WEIGHTS))
        known = begun.held_out if begun else _sides_of_neighbour(parent, labels, share) | _sides_of_runs(runs)
        hashes, paths = _hashes(whole), list(map(as_text, whole.image_files))
        earlier = [known.get(content, known.get(path)) for content, path in zip(hashes, paths, strict=True)]
        _add_copies(earlier, whole, runs)
        self._held_out = held_out = choose_held_out(whole, share, hashes, earlier)
        sides = dict(zip(hashes + paths, held_out.tolist() * 2, strict=True))
        self._sides, self._is_new = Sides(labels, share, digest, known | sides), not begun
        self.train = whole.with_images(~held_out)

        kept = 0 if begun else len(earlier) - earlier.count(None)
        summary = f"Held out {held_out.sum()} of {len(earlier)} images for validation"
        summary += f"; {kept} keep their side from an earlier run" * bool(kept)
        if abs(held_out.mean() - share) > share / 3:
            logger.warning("%s. That is far from the %.0f%% that was wanted.", summary, 100 * share)
        else:
            logger.info("%s", summary)

    def store(self, folder: Path) -> dict[str, Any]:
        """Return the settings that name it."""
        parts = {
            f"{SPLIT}/train.json": self.train,
            f"{SPLIT}/val.json": self._whole.with_images(self._held_out),
        }
        record = Record(folder, "split")
        record.refuse_foreign([*parts, _SIDES])
        for name, part in parts.items():
            record.write(name, as_coco(part, part.image_files))
        if self._is_new:
            record.write(_SIDES, as_json(self._sides))
        train, val = (str(folder.absolute() / name) for name in parts)
        return {"DATASETS.TRAIN": (train,), "DATASETS.TEST": (val,)}


def _hashes(dataset: Dataset) -> list[str]:
    return [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in dataset.image_files]


def _sides_of_neighbour(parent: Path, labels: Sequence[str], share: float) -> dict[str, bool]:
    """Those of the latest run beside this one that split the same labels, so that their scores compare."""
    for path in sorted(parent.glob(f"*/{_SIDES}"), key=lambda each: each.stat().st_mtime, reverse=True):
        sides = stored_sides(path.parent.parent)
        if sides and (sides.labels, sides.share) == (labels, share):
            return sides.held_out
    return {}


def _sides_of_runs(runs: Sequence[CfgNode]) -> dict[str, bool]:
    """A split carries forward the sides of those before it, so the latest serves."""
    return next((sides.held_out for cfg in runs if (sides := stored_sides(Path(cfg.OUTPUT_DIR)))), {})


def _add_copies(earlier: list[bool | None], whole: Dataset, runs: Sequence[CfgNode]) -> None:
    """Give images the side of their copies in the runs' data, since a new export saves every file anew."""
    if not runs:
        return
    position = {file: index for index, file in enumerate(whole.image_files)}
    unplaced = whole.with_images(np.array([side is None for side in earlier]))
    for pair in shared_images(
        whole.with_images(np.array([side is not False for side in earlier])), data_of(runs)
    ):
        if pair.is_copy or earlier[position[pair.file]] is None:
            earlier[position[pair.file]] = False
    for pair in shared_images(unplaced, data_of(runs[:1], "TEST")):
        if earlier[position[pair.file]] is None:
            earlier[position[pair.file]] = True
