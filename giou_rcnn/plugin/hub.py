"""`hf://owner/name` weights: torchvision-style ResNets from the Hugging Face Hub."""

import functools
import json
import pickle
import re
import tempfile
from pathlib import Path
from typing import IO, Any

from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager
from filelock import FileLock
from iopath.common.file_io import PathHandler

from giou_rcnn.errors import UserError
from giou_rcnn.files import atomic_write
from giou_rcnn.modeling.pretrained import NEEDED_SETTINGS, PREFIX, meet_settings

_DETR_BACKBONE = "model.backbone.conv_encoder.model."
_RESNET_WEIGHT = re.compile(r"(?!fc\.|model\.|bbox_pred|class_labels).*(?<!num_batches_tracked)")


def _detectron2_name(name: str) -> str:
    name = re.sub(r"^layer(\d)", lambda stage: f"res{int(stage[1]) + 1}", name)
    name = re.sub(r"bn(\d)", r"conv\1.norm", name)
    name = name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
    return name if name.startswith("res") else f"stem.{name}"


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        description = json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())
        weights = Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the Hub's errors share no base class
        raise UserError(f"Cannot download {PREFIX}{repository}: {str(error).splitlines()[0]}") from error
    mean = [round(255 * value, 3) for value in description.get("pretrained_cfg", {}).get("mean", [])]
    is_timm = "resne" in description.get("architecture", "") and mean == NEEDED_SETTINGS["MODEL.PIXEL_MEAN"]
    is_detr = description.get("model_type") == "detr" and "resne" in (description.get("backbone") or "")
    if not is_timm and not is_detr:
        raise UserError(
            f"{PREFIX}{repository} is not a timm ResNet with ImageNet's normalisation, such as "
            f"{PREFIX}timm/resnet50.tv_in1k, nor a DETR on one, such as {PREFIX}facebook/detr-resnet-50"
        )
    return weights


def _save(weights: dict[str, Any], source: str, path: Path) -> None:
    with atomic_write(path) as stream:
        pickle.dump({"model": weights, "__author__": source, "matching_heuristics": True}, stream)


_scratch = functools.cache(tempfile.TemporaryDirectory)  # it lasts as long as the process


class HubHandler(PathHandler):
    """Serves the weights in the zoo's own `.pkl` form, so that stock's checkpointer loads them too."""

    def _get_supported_prefixes(self) -> list[str]:
        return [PREFIX]

    def _get_local_path(self, path: str, force: bool = False, **kwargs: Any) -> str:
        from huggingface_hub.constants import HF_ASSETS_CACHE
        from safetensors.numpy import load_file

        repository = path.removeprefix(PREFIX)
        original = _download(repository)
        revision = original.parent.name
        converted = Path(
            HF_ASSETS_CACHE, "giou_rcnn", repository.replace("/", "--"), "default", f"{revision}.pkl"
        )
        if converted.exists():  # before any lock, since the cache may be read-only
            return str(converted)
        weights = {
            _detectron2_name(name.removeprefix(_DETR_BACKBONE)): array
            for name, array in load_file(original).items()
            if _RESNET_WEIGHT.fullmatch(name.removeprefix(_DETR_BACKBONE))
        }
        try:
            with FileLock(converted.with_suffix(".lock")):
                _save(weights, path, converted)
        except OSError:
            _save(weights, path, converted := Path(_scratch().name, converted.name))
        return str(converted)

    def _open(self, path: str, mode: str = "r", buffering: int = -1, **kwargs: Any) -> IO[Any]:
        return Path(self._get_local_path(path)).open(mode, buffering)


def install() -> None:
    if "freeze" in vars(CfgNode):
        return
    PathManager.register_handler(HubHandler())

    # Freezing is the one point at which anyone's training script has its final MODEL.WEIGHTS.
    def freeze(cfg: CfgNode) -> None:
        meet_settings(cfg)
        super(CfgNode, cfg).freeze()

    CfgNode.freeze = freeze
