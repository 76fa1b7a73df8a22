"""The checkpoint file: written whole or not at all, and read without running code from it."""

import functools
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager
from torch import Tensor

from giou_rcnn.config.files import config_from_dump
from giou_rcnn.errors import UserError
from giou_rcnn.files import atomic_write
from giou_rcnn.modeling.yolo.darknet_file import is_darknet_file, read_darknet_file

FORMAT_VERSION = 1

# What NumPy 1 and 2 name in the pickle of an array or a scalar.
_NUMPY_NAMES: dict[str, Any] = {"numpy.ndarray": np.ndarray, "numpy.dtype": np.dtype} | {
    f"numpy.{core}.{name}": rebuild
    for core in ("core", "_core")
    for name, rebuild in {
        "multiarray._reconstruct": np.empty(0).__reduce__()[0],
        "multiarray.scalar": np.float64(0).__reduce__()[0],
        "numeric._frombuffer": np.empty(1).__reduce_ex__(5)[0],
    }.items()
}
_PLAIN_NAMES = _NUMPY_NAMES | dict.fromkeys(
    ["collections.OrderedDict", "detectron2.config.config.CfgNode", "yacs.config.CfgNode"], OrderedDict
)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return str.encode
        if f"{module}.{name}" not in _PLAIN_NAMES:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return _PLAIN_NAMES[f"{module}.{name}"]


@dataclass
class Checkpoint:
    """Weights from anywhere. Ours also have `config`; those that can be resumed also have `optimizer`."""

    source: str
    weights: dict[str, Tensor]
    config: CfgNode | None = None
    steps: int = 0  # training steps behind the weights
    data_digest: str = ""
    images_digest: str = ""  # absent from the checkpoints of release 4cb9b70
    score: float | None = None
    min_score: float | None = None  # the threshold with the best F1 in these weights' validation
    optimizer: dict[str, dict[str, Any]] | None = None  # by parameter name
    scaler: dict[str, Any] = field(default_factory=dict)
    match_by_suffix: bool = False  # the zoo's backbones name layers without the model's prefix
    caffe2_names: bool = False


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    assert checkpoint.config is not None
    content = {
        # These two are what stock Detectron2 reads.
        "model": {name: value.contiguous() for name, value in checkpoint.weights.items()},
        "iteration": checkpoint.steps - 1,
        "giou_rcnn": {
            "format_version": FORMAT_VERSION,
            "config": checkpoint.config.dump(),
            "data_digest": checkpoint.data_digest,
            "images_digest": checkpoint.images_digest,
            "score": checkpoint.score,
            "min_score": checkpoint.min_score,
            "optimizer": checkpoint.optimizer,
            "scaler": checkpoint.scaler,
        },
    }
    try:
        with atomic_write(path) as stream:
            torch.save(content, stream)
    except (OSError, RuntimeError) as error:  # torch hides a failed write behind a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise UserError(
            f"Cannot write {path}: {cause}. Earlier checkpoints are whole: make room, then add --resume."
        ) from error


class DamagedCheckpoint(UserError):
    pass


@functools.lru_cache(8)
def _damaged_member(path: Path, changed_at: int) -> str | None:
    """torch stores a CRC for each tensor unless told not to, but never checks it."""
    with zipfile.ZipFile(path) as archive:
        return archive.testzip() if any(member.CRC for member in archive.infolist()) else None


def _unpickle(path: Path, lazily: bool) -> Any:
    if path.suffix == ".pkl":
        with path.open("rb") as stream:
            return _PlainUnpickler(stream, encoding="latin1").load()
    if zipfile.is_zipfile(path) and (member := _damaged_member(path, path.stat().st_ctime_ns)):
        raise zipfile.BadZipFile(member)
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLefd"}
    with torch.serialization.safe_globals(
        [*((value, name) for name, value in _PLAIN_NAMES.items()), *dtypes]
    ):
        return torch.load(
            path, map_location="cpu", weights_only=True, mmap=lazily and zipfile.is_zipfile(path)
        )


def _local_file(source: str) -> Path:
    try:
        path = Path(PathManager.get_local_path(source))
    except OSError as error:
        raise UserError(
            f"Cannot download {source}: {error}. Try MODEL.WEIGHTS hf://timm/resnet50.tv_in1k"
        ) from error
    if not path.is_file():
        advice = '. Darknet publishes its own; MODEL.WEIGHTS "" trains from scratch'
        raise UserError(f"There is no weights file {source}{advice if is_darknet_file(path) else ''}")
    return path


def read_checkpoint(source: str | Path, *, lazily: bool = False) -> Checkpoint:
    """Read ours, stock's or Darknet's, by path or URL. `lazily` leaves the tensors on disk."""
    source = str(source)
    path = _local_file(source)
    if is_darknet_file(path):
        return Checkpoint(source, read_darknet_file(path))
    try:
        content = _unpickle(path, lazily)
    except Exception as error:  # a damaged pickle can raise anything
        if "GLOBAL " in str(error):
            name = str(error).split("GLOBAL ")[1].split()[0]
            raise UserError(f"{source} is refused: loading it would run code ({name})") from error
        raise DamagedCheckpoint(f"{source} is cut short, damaged, or not a checkpoint") from error
    named = content.get("model", content.get("blobs", content)) if isinstance(content, dict) else None
    if not isinstance(named, dict):
        raise UserError(f"{source} holds no named weights")
    weights = {
        name.removeprefix("module."): torch.tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in named.items()
        if isinstance(value, np.ndarray | Tensor) and not name.endswith("_momentum")
    }
    ours = content.get("giou_rcnn")
    if ours is None:
        caffe2 = path.suffix == ".pkl" and "model" not in content
        by_suffix = caffe2 or content.get("matching_heuristics", False)
        caffe2 = caffe2 or content.get("__author__") == "Caffe2"
        return Checkpoint(source, weights, match_by_suffix=by_suffix, caffe2_names=caffe2)
    if ours["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{source} has format {ours['format_version']}, from a newer giou_rcnn: upgrade to read it"
        )
    return Checkpoint(
        source,
        weights,
        config_from_dump(ours["config"]),
        steps=content["iteration"] + 1,
        images_digest=ours.get("images_digest", ""),
        min_score=ours.get("min_score"),
        **{name: ours[name] for name in ("data_digest", "score", "optimizer", "scaler")},
    )
