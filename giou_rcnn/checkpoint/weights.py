"""Build a model and give it a checkpoint's weights, or say why they do not fit."""

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.config import CfgNode
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import build_model
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from giou_rcnn.checkpoint.file import Checkpoint
from giou_rcnn.config.checks import blaming_settings
from giou_rcnn.config.overrides import flatten
from giou_rcnn.errors import UserError
from giou_rcnn.modeling import pretrained
from giou_rcnn.modeling.extension import refuse_missing_extension
from giou_rcnn.modeling.yolo.darknet import DarkNet53
from giou_rcnn.speed import accelerate

logger = logging.getLogger(__name__)

PRETRAINED_LAYER = re.compile(r"(^|\.)(stem|(res|dark)\d\.\d+)\.")
_PER_CLASS = re.compile(r"\.(cls_score|bbox_pred|mask_head\.predictor|anchor_outputs)\.")
# Stored by other Detectron2 versions, or of a head whose absence changes no box.
_HARMLESS_EXTRA = re.compile(r"cell_anchors|^pixel_(mean|std)$|\.(mask|keypoint)_head\.|num_batches_tracked")


def first_non_finite(weights: Mapping[str, Tensor]) -> str | None:
    # The extremes show a NaN too, and are far quicker than `isfinite` on everything.
    for name, value in weights.items():
        real = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        if real.is_floating_point() and real.numel() and not torch.stack(real.aminmax()).isfinite().all():
            return name
    return None


class _WithoutRandomStart(TorchFunctionMode):
    """Leaves new parameters unfilled, for a model whose weights will all be loaded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.uniform_, Tensor.normal_, nn.init.kaiming_uniform_):
            target = args[0] if args else kwargs["tensor"]
            if isinstance(target, nn.Parameter):
                return target
        return func(*args, **kwargs)


def _layers(names: Iterable[str]) -> str:
    """A short list of the modules that hold these weights."""
    modules = (re.sub(r"\.?\d+(?=\.|$)", "", ".".join(name.split(".")[:-1][:3])) for name in names)
    unique = list(dict.fromkeys(modules))
    return ", ".join(unique[:12]) + (", ..." if len(unique) > 12 else "")


def load_weights(model: nn.Module, checkpoint: Checkpoint, *, fine_tune: bool, other_classes: bool) -> None:
    """To `fine_tune`, the pretrained part must be whole and the rest may start afresh. Else all must fit."""
    wanted, given = model.state_dict(), checkpoint.weights
    if bad := first_non_finite(given):
        raise UserError(f"{checkpoint.source} is refused: {bad} holds NaN or infinity")
    if checkpoint.match_by_suffix:
        given = align_and_update_state_dicts(wanted, given, c2_conversion=checkpoint.caffe2_names)

    misshapen = [name for name in wanted if name in given and given[name].shape != wanted[name].shape]
    per_class = [name for name in wanted if _PER_CLASS.search(name)]
    replaced = per_class if fine_tune and (other_classes or set(misshapen) & set(per_class)) else []
    fitting = {name: given[name] for name in wanted if name in given and name not in replaced}
    if checkpoint.caffe2_names:  # these have the statistics folded into scale and bias
        for name in wanted.keys() - fitting.keys():
            if name.endswith(("running_mean", "running_var")):
                fitting[name] = torch.full_like(wanted[name], float(name.endswith("var")))
    missing = [name for name in wanted if name not in fitting and not name.endswith("num_batches_tracked")]
    unused = [name for name in given if name not in wanted and not _HARMLESS_EXTRA.search(name)]

    unfit = f"{checkpoint.source} does not fit this model"
    if not fitting:
        raise UserError(f"{unfit}: none of its {len(given)} weights has the name of a layer")
    if not any(PRETRAINED_LAYER.search(name) for name in fitting) and any(
        map(PRETRAINED_LAYER.search, unused)
    ):
        raise UserError(f"{unfit}: it has another backbone")
    for name in misshapen:
        if name not in replaced:
            cause = " (the number of classes differs)" if name in per_class else ""
            shapes = f"{tuple(given[name].shape)} there and {tuple(wanted[name].shape)} here"
            raise UserError(f"{unfit}: {name} is {shapes}{cause}")
    if needed := [name for name in missing if not fine_tune or PRETRAINED_LAYER.search(name)]:
        raise UserError(f"{unfit}: it has no weights for {_layers(needed)}")
    if surplus := [name for name in unused if not fine_tune or PRETRAINED_LAYER.search(name)]:
        raise UserError(f"{unfit}: the model has no place for {_layers(surplus)}")

    model.load_state_dict(wanted | fitting)
    logger.info("Weights: %s", checkpoint.source)
    if missing:
        logger.info("Starting afresh: %s", _layers(missing))


def make_model(cfg: CfgNode, checkpoint: Checkpoint | None, *, fine_tune: bool = False) -> nn.Module:
    refuse_missing_extension(cfg, training=False)
    loads_all = checkpoint is not None and not fine_tune
    with blaming_settings("build the model"), _WithoutRandomStart() if loads_all else nullcontext():
        model = build_model(cfg)
    if checkpoint is not None:
        other_classes = (
            checkpoint.config is not None and checkpoint.config.GIOU.CLASS_NAMES != cfg.GIOU.CLASS_NAMES
        )
        load_weights(model, checkpoint, fine_tune=fine_tune, other_classes=other_classes)
        if checkpoint.config is None and not checkpoint.source.startswith(
            (pretrained.PREFIX, "detectron2://")
        ):
            assumed = ", ".join(f"{key} {flatten(cfg)[key]}" for key in pretrained.NEEDED_SETTINGS)
            logger.info("They do not say what input they expect. The config gives %s", assumed)
    elif any(isinstance(module, FrozenBatchNorm2d) for module in model.modules()):
        for_resnet = f"MODEL.WEIGHTS {pretrained.PREFIX}timm/resnet50.tv_in1k, or MODEL.RESNETS.NORM GN "
        raise UserError(
            "MODEL.WEIGHTS is empty, and frozen batch norm diverges without pretrained weights. Set "
            f"{'' if isinstance(model.backbone, DarkNet53) else for_resnet}MODEL.BACKBONE.FREEZE_AT 0."
        )
    return accelerate(model) if cfg.GIOU.ACCELERATE else model


def follow_pyramid(cfg: CfgNode, checkpoint: Checkpoint) -> None:
    """A pyramid that was trained without a norm gets none, whatever the config says: its heads would fail."""
    if any(re.search(r"fpn_lateral\d\.bias|fpn_inner_\w+_b$", name) for name in checkpoint.weights):
        cfg.MODEL.FPN.NORM = ""
