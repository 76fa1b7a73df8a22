"""Resolve a job's config from its file, overrides, device, weights and data. Then it is frozen."""

import logging
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer

from giou_rcnn.checkpoint.file import Checkpoint
from giou_rcnn.checkpoint.weights import follow_pyramid
from giou_rcnn.config.overrides import LENGTH, STEPS, apply_settings, as_lists, flatten, steps_for
from giou_rcnn.config.roles import role_of
from giou_rcnn.config.shipped import is_recipe, is_shipped
from giou_rcnn.config.yaml_files import files_behind
from giou_rcnn.data.masks import POLYGONS, RLE
from giou_rcnn.data.pixel_range import UNMEASURED, as_kind_of, joined, range_of_set, refuse_far_outside
from giou_rcnn.engine.data_checks import check_leaks, refuse_unlearnable_classes
from giou_rcnn.engine.distributed import on_main
from giou_rcnn.engine.request import JobRequest
from giou_rcnn.engine.resuming import reconcile
from giou_rcnn.errors import UserError
from giou_rcnn.families import family_of
from giou_rcnn.loading.catalog import is_registered
from giou_rcnn.loading.job_data import JobData, read_job_data
from giou_rcnn.loading.mapper import usable_objects
from giou_rcnn.metrics.protocols import COCO_LIMIT, detection_limit
from giou_rcnn.modeling import pretrained

logger = logging.getLogger(__name__)

_CHANGED_WITH_ADAMW = (
    "SOLVER.",
    "GIOU.OPTIMIZER",
    "GIOU.BACKBONE_LR_FACTOR",
    "INPUT.RCNN.",
    "MODEL.WEIGHTS",
    "MODEL.ROI_BOX_HEAD.CLS_",
    "GIOU.STEPS_FOLLOW_LENGTH",
)


def resolve(
    request: JobRequest,
    processes: int,
    weights: Checkpoint | None = None,
    *,
    resuming: bool = False,
    classes: Sequence[str] = (),
) -> tuple[CfgNode, JobData]:
    """The frozen config and the checked data, for a job that starts from, resumes or scores `weights`.

    `classes` are those of a study that has begun.
    """
    cfg = DefaultTrainer.auto_scale_workers(request.stated_config(), processes)
    named, trained = set(request.overrides), weights.config if weights else None
    resumed = trained if resuming else None

    if request.eval_only and weights:
        cfg.MODEL.WEIGHTS = weights.source
        # Stock's checkpoints have no class names: those of the training labels, if named, give the order.
        train = [] if trained else [name for name in cfg.DATASETS.TRAIN if not is_registered(name)]
        if trained:
            _take_model_settings(cfg, trained, request.overrides)
        else:
            logger.info("The weights name no classes, so the labels' order is taken to be theirs")
    else:
        train = cfg.DATASETS.TRAIN
        if cfg.SEED < 0:
            cfg.SEED = resumed.SEED if resumed else on_main(lambda: secrets.randbelow(2**31))
        if trained:
            _take_input_settings(cfg, trained, named)

    if weights and "MODEL.FPN.NORM" not in named:
        follow_pyramid(cfg, weights)
    if trained and (resumed or request.eval_only) and cfg.GIOU.CLASSES != trained.GIOU.CLASSES:
        raise UserError(
            f"The model was trained with --classes {trained.GIOU.CLASSES!r}, which cannot change now. "
            "To score it on other classes, give its detections.json to `giou-rcnn evaluate --classes`."
        )
    known_classes = trained.GIOU.CLASS_NAMES if trained else classes
    data = read_job_data(
        cfg, train, known_classes, may_change_classes=not (request.eval_only or resumed or classes)
    )
    data = _with_one_pixel_range(cfg, data, resumed, "GIOU.PIXEL_RANGE" in named)
    if not resumed:
        refuse_unlearnable_classes(data)
        on_main(lambda: check_leaks(cfg, data))
    if resumed and resumed.TEST.DETECTIONS_PER_IMAGE == cfg.TEST.DETECTIONS_PER_IMAGE:
        named.add("TEST.DETECTIONS_PER_IMAGE")
    _fit_to_data(cfg, data, named)
    if resumed and weights:
        _keep_former_defaults(cfg, resumed, request)
        reconcile(cfg, data, weights)
    cfg.freeze()
    return cfg, data


def _keep_former_defaults(cfg: CfgNode, resumed: CfgNode, request: JobRequest) -> None:
    """A run goes on as it began, though a later release would choose otherwise."""
    kept = {"INPUT.MASK_FORMAT", "DATALOADER.FILTER_EMPTY_ANNOTATIONS", "SOLVER.WARMUP_ITERS"}
    files = list(files_behind(request.config_file)) if request.config_file else []
    if any(is_recipe(path) for path, _ in files):
        kept |= {"GIOU.ADAM_BETA2", "MODEL.ROI_HEADS.JITTERED_PROPOSALS"}
        if resumed.GIOU.OPTIMIZER == "sgd":
            kept |= {key for key in flatten(cfg) if key.startswith(_CHANGED_WITH_ADAMW)}
    if cfg.SOLVER.MAX_ITER == resumed.SOLVER.MAX_ITER:
        kept.add(STEPS)
    chosen = {key for path, own in files if not is_shipped(path) for key in own} | set(request.overrides)
    former = flatten(resumed)
    if former["GIOU.STEPS_FOLLOW_LENGTH"]:
        former[STEPS] = steps_for(former, cfg.SOLVER.MAX_ITER if LENGTH in chosen else former[LENGTH])
    apply_settings(cfg, {key: former[key] for key in kept - chosen})


def _with_one_pixel_range(cfg: CfgNode, data: JobData, resumed: CfgNode | None, is_named: bool) -> JobData:
    """The one that is named or stored, or else the training images'."""
    datasets = [*data.train, *data.test.values()]
    given = (resumed if resumed and not is_named else cfg).GIOU.PIXEL_RANGE
    if data.train and cfg.GIOU.CLASS_NAMES and not (resumed or is_named):
        given = []  # the config file is an earlier run's, and that range was its data's
    if given and not resumed and (is_named or data.train) and tuple(given) != UNMEASURED:
        given = as_kind_of(given, joined(dataset.value_span for dataset in datasets))
    found = range_of_set(joined(dataset.value_span for dataset in data.train))
    cfg.GIOU.PIXEL_RANGE = list(given if resumed else given or found or ())
    if not cfg.GIOU.PIXEL_RANGE:
        return data
    data = data.with_pixel_range(tuple(cfg.GIOU.PIXEL_RANGE))
    if found:
        logger.info("Pixel values: %g is black and %g is white", *cfg.GIOU.PIXEL_RANGE)
    for dataset in () if is_named or resumed else (*data.train, *data.test.values()):
        refuse_far_outside(dataset.pixel_range, dataset.value_span, dataset.source)
    return data


def _take_input_settings(cfg: CfgNode, trained: CfgNode, named: Collection[str]) -> None:
    """To fine-tune weights, feed them as they were fed, unless the command says otherwise."""
    stored = flatten(trained)
    # With another number of box regressors, the layers for each class would start afresh.
    keys = *pretrained.NEEDED_SETTINGS, "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG"
    apply_settings(cfg, {key: stored[key] for key in keys if key not in named})
    if as_lists(cfg.MODEL.YOLO.ANCHORS) != as_lists(trained.MODEL.YOLO.ANCHORS):
        logger.warning(
            "The weights must learn other anchors than their own, which are MODEL.YOLO.ANCHORS '%s'",
            trained.MODEL.YOLO.ANCHORS,
        )


def _take_model_settings(cfg: CfgNode, trained: CfgNode, overrides: Mapping[str, Any]) -> None:
    """To score weights, build their model as it was trained, whatever the config file says."""
    stored = {key: value for key, value in flatten(trained).items() if not role_of(key).scoring_may_change}
    apply_settings(cfg, stored)
    apply_settings(cfg, {key: value for key, value in overrides.items() if key in stored})


def _fit_to_data(cfg: CfgNode, data: JobData, named: Collection[str]) -> None:
    """Set what follows from the data. A detection limit or mask format whose key is `named` stays."""
    names = data.class_names
    cfg.GIOU.CLASS_NAMES = names
    apply_settings(cfg, {family_of(cfg).num_classes: len(names)})
    logger.info("Classes (%d): %s", len(names), ", ".join(names[:10]) + (", ..." if len(names) > 10 else ""))

    if data.train:
        sizes = np.concatenate([dataset.image_sizes for dataset in data.train])
        cfg.GIOU.IMAGE_SIZE = sizes[np.argsort(sizes.prod(axis=1), kind="stable")[len(sizes) // 2]].tolist()

    datasets = [*data.train, *data.test.values()]
    limit = max(detection_limit(dataset) for dataset in datasets)
    crowded = limit > max(cfg.TEST.DETECTIONS_PER_IMAGE, COCO_LIMIT)
    if crowded and "TEST.DETECTIONS_PER_IMAGE" not in named:
        family_of(cfg).allow_detections(cfg, limit)
        logger.info("The images are crowded, so the model may make %d detections in each", limit)

    if cfg.MODEL.MASK_ON:
        # Under "polygon", only an image that has an RLE mask gets bitmasks, which are far larger.
        kinds = {kind for d in data.train or datasets for kind in np.unique(d.mask_kinds[d.trainable])}
        if "INPUT.MASK_FORMAT" not in named:
            cfg.INPUT.MASK_FORMAT = "bitmask" if RLE in kinds and POLYGONS not in kinds else "polygon"
        for dataset in data.train:
            if dataset.masks is None:
                raise UserError(
                    f"{dataset.source} has no masks: use a faster_rcnn config, or MODEL.MASK_ON False"
                )
            maskless = np.flatnonzero(dataset.trainable & ~usable_objects(dataset, needs_masks=True))
            if len(maskless):
                first = dataset.image_files[dataset.image_index[maskless[0]]]
                logger.warning(
                    "%d objects without a mask are not trained on; one is in %s", len(maskless), first
                )
