"""`giou-rcnn train` as a function."""

import argparse
import json
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from giou_rcnn.checkpoint.run_folder import RunFolder
from giou_rcnn.cli.train import carry_out
from giou_rcnn.config.overrides import parse_overrides
from giou_rcnn.predict.predictor import Predictor
from giou_rcnn.signals import Stopped

Location = str | os.PathLike[str]
Labels = Location | Sequence[Location]


@dataclass(frozen=True)
class Run(os.PathLike[str]):
    """A job's folder. It serves wherever that path does."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def results(self) -> dict[str, Any]:
        return json.loads(RunFolder(self.path).results.read_bytes())

    @property
    def report(self) -> Path:
        return RunFolder(self.path).report

    def predictor(self, **options: Any) -> Predictor:
        return Predictor(self.path, **options)


def train(
    train: Labels | None = None,
    val: Labels | float | None = None,
    *,
    output: Location | None = None,
    config_file: Location = "",
    overrides: Mapping[str, Any] | Sequence[Any] = (),
    epochs: float | None = None,
    classes: str | Sequence[str] | None = None,
    images: Location | None = None,
    val_images: Location | None = None,
    allow_leaks: bool = False,
    resume: bool = False,
    eval_only: bool = False,
    num_gpus: int | None = None,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str = "auto",
) -> Run:
    """The arguments are the command's options, and `output` is OUTPUT_DIR. Bad input raises UserError."""
    settings = parse_overrides(overrides) | ({"OUTPUT_DIR": output} if output else {})
    arguments = argparse.Namespace(
        train=_names(train),
        val=_names(val),
        config_file=os.fspath(config_file),
        opts={
            key: os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in settings.items()
        },
        epochs=epochs,
        classes=classes if classes is None or isinstance(classes, str) else ",".join(classes),
        images=images and os.fspath(images),
        val_images=val_images and os.fspath(val_images),
        allow_leaks=allow_leaks,
        resume=resume,
        eval_only=eval_only,
        num_gpus=num_gpus,
        num_machines=num_machines,
        machine_rank=machine_rank,
        dist_url=dist_url,
    )
    try:
        return Run(carry_out(arguments, owns_process=False))
    except Stopped as stop:
        if stop.code == 128 + signal.SIGINT:  # a notebook's stop button must not end its kernel
            raise KeyboardInterrupt from None
        raise


def _names(labels: Labels | float | None) -> list[str] | None:
    several = isinstance(labels, Sequence) and not isinstance(labels, str)
    return None if labels is None else list(map(str, labels if several else [labels]))  # type: ignore[arg-type]
