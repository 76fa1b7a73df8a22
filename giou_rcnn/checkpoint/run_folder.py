"""A run's output folder: who may write to it, and which checkpoint is its latest."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import yaml
from detectron2.config import CfgNode

from giou_rcnn.checkpoint.file import Checkpoint, DamagedCheckpoint, read_checkpoint
from giou_rcnn.config.files import config_from_dump
from giou_rcnn.data.class_files import folder_for
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.errors import UserError
from giou_rcnn.families import family_of
from giou_rcnn.files import atomic_write
from giou_rcnn.outputs import UNFINISHED, Record

logger = logging.getLogger(__name__)

SPLIT = "split"  # the subfolder for labels that the run has split itself


def read_whole(path: Path) -> Checkpoint | None:
    """A checkpoint with its tensors left on disk, or None if it is absent or damaged."""
    try:
        return read_checkpoint(path, lazily=True) if path.exists() else None
    except DamagedCheckpoint as error:
        logger.warning("Passing over a checkpoint: %s", error)
        return None


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.record = Record(self.path, "train")
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.json"
        self.results = self.path / "results.json"
        self.report = self.path / "report.html"
        self.status = self.path / "status.json"
        self.log = self.path / "log.txt"
        self.final = self.path / "model_final.pth"
        self.best = self.path / "model_best.pth"
        self.last = self.path / "model_last.pth"  # saved on a signal and before an evaluation

    def periodic(self, steps: int) -> Path:
        return self.path / f"model_{steps - 1:07d}.pth"

    def is_used(self) -> bool:
        return any(map(Path.exists, (self.config, self.metrics, self.results))) or any(
            self.path.glob("model_*.pth")
        )

    def read_config(self) -> CfgNode | None:
        """None if there is none, or if it is not one of ours."""
        text = self.config.read_text("utf-8-sig", "replace") if self.config.exists() else ""
        try:
            return config_from_dump(text) if "\nGIOU:" in text else None
        except yaml.YAMLError as error:
            raise UserError(f"{self.config} is damaged: {' '.join(str(error).split())}") from error

    def adopt_split(self, cfg: CfgNode) -> None:
        """Point a stored config at this folder's own split, which moves with the folder."""
        own = {f"{SPLIT}/{path.name}": str(path.absolute()) for path in self.path.glob(f"{SPLIT}/*.json")}
        for role in ("TRAIN", "TEST"):
            cfg.DATASETS[role] = tuple(
                own.get("/".join(Path(name).parts[-2:]), name) for name in cfg.DATASETS[role]
            )

    def write_config(self, cfg: CfgNode) -> None:
        with atomic_write(self.config) as stream:
            stream.write(cfg.dump().encode())

    def claim(self, ending: Sequence[str], earlier_ending: Sequence[str] | None) -> None:
        """`earlier_ending` is that of the run being resumed, which may be older than the record."""
        # Not checkpoints, whose presence makes a folder used, nor logs, which are only added to.
        always = [self.config.name, self.metrics.name, self.status.name]
        if earlier_ending is None:
            self.record.forget()
        else:
            # No run from before the record had a report, so a file of that name would be the user's.
            self.record.add({*always, *earlier_ending} - {self.report.name} - self.record.entries().keys())
        self.record.claim([*always, *ending])

    def prune(self, keep: int) -> None:
        """Delete the periodic checkpoints that are on record, but for the latest `keep`."""
        periodic = [
            self.path / name
            for name, noted in self.record.entries().items()
            if name.endswith(".pth") and noted == UNFINISHED
        ]
        for path in sorted(filter(Path.exists, periodic), reverse=True)[keep:]:
            path.unlink()

    def latest_checkpoint(self, *, lazily: bool = False) -> Checkpoint | None:
        """The whole checkpoint with the most steps behind it. There is no pointer file to go stale."""
        periodic = sorted(self.path.glob("model_[0-9]*.pth"), reverse=True)
        named = [path for path in (self.final, self.last) if path.exists()]
        newest = [*map(read_whole, named), next(filter(None, map(read_whole, periodic)), None)]
        if found := [checkpoint for checkpoint in newest if checkpoint]:
            latest = max(found, key=lambda checkpoint: checkpoint.steps)
            return latest if lazily else read_checkpoint(latest.source)
        if periodic or named:
            raise UserError(f"Every checkpoint in {self.path} is damaged")
        return None

    def reopen(self, earlier_ending: Sequence[str]) -> None:
        """Before a finished run trains on, set its ending aside, so that it cannot pass for the new one's."""
        ending = [path for name in earlier_ending if (path := self.path / name).exists()]
        final = read_whole(self.final)
        if final is None and self.final.exists():
            ending.append(self.final)
        if ending:
            archive = new_numbered_folder(self.path, "earlier_end")
            for path in ending:
                path.replace(archive / path.name)
        if final:
            self.final.replace(self.periodic(final.steps))


def detections_folders(val_names: Sequence[str]) -> list[str]:
    """With several validation sets, each one's detections go to a folder of its own."""
    numbered = [f"val{number}_{Path(name).stem}" for number, name in enumerate(val_names, start=1)]
    return numbered if len(numbered) > 1 else [""] * len(numbered)


def ending_of(cfg: CfgNode, datasets: Iterable[Dataset]) -> list[str]:
    """What a job writes when it ends."""
    folders = detections_folders(list(dict.fromkeys(cfg.DATASETS.TEST)))
    by_class = filter(None, (folder_for(dataset, family_of(cfg).is_rotated) for dataset in datasets))
    return ["results.json", "report.html", *(["detections.json", *by_class] if folders == [""] else folders)]


def new_numbered_folder(parent: Path, name: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (path := parent / f"{name}_{number}").mkdir()
            break
    return path


def read_trained(run: str | Path, *, lazily: bool = False) -> Checkpoint:
    """A checkpoint, or the latest one of a run's folder."""
    if not Path(run).is_dir():
        return read_checkpoint(run, lazily=lazily)
    checkpoint = RunFolder(run).latest_checkpoint(lazily=lazily)
    if checkpoint is None:
        inside = next((f", but there is in {path.parent}" for path in Path(run).glob("*/*/model_*.pth")), "")
        raise UserError(f"There is no checkpoint in {run}{inside}")
    return checkpoint
