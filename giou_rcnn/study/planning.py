"""Check a study's config and data before any run starts, and draw up its plan."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from msgspec.structs import replace

from giou_rcnn.checkpoint.run_folder import RunFolder
from giou_rcnn.config.files import read_config
from giou_rcnn.config.overrides import flatten
from giou_rcnn.config.shipped import find_config, is_shipped
from giou_rcnn.data import Dataset
from giou_rcnn.data.leaks import check_held_out
from giou_rcnn.data.pixel_range import UNMEASURED
from giou_rcnn.engine.holding_out import Split, stored_sides
from giou_rcnn.engine.request import PATH_SETTINGS, JobRequest
from giou_rcnn.engine.resolving import resolve
from giou_rcnn.errors import UserError
from giou_rcnn.families import family_of
from giou_rcnn.loading.catalog import is_registered, load_dataset
from giou_rcnn.loading.job_data import JobData
from giou_rcnn.study.arms import ARM_KEYS, choose_arms, papers_losses
from giou_rcnn.study.plan import Plan, check_same_study, read_plan, shared_settings
from giou_rcnn.study.runs import Run, runs_of

logger = logging.getLogger(__name__)

DEFAULT_SEEDS = 3
_CHOSEN_BY_RELEASE = (
    "INPUT.MASK_FORMAT",
    "GIOU.PIXEL_RANGE",
    "SOLVER.STEPS",
    "DATALOADER.FILTER_EMPTY_ANNOTATIONS",
)
_BEFORE_THEY_WERE_KEYS = {
    "GIOU.PIXEL_RANGE": list(UNMEASURED),
    "GIOU.OPTIMIZER": "sgd",
    "GIOU.BACKBONE_LR_FACTOR": 1.0,
    "GIOU.ADAM_BETA2": 0.999,
    "MODEL.ROI_HEADS.JITTERED_PROPOSALS": 0,
}
_SET_BY = {"SEED": "--seeds", "OUTPUT_DIR": "--output"} | dict.fromkeys(ARM_KEYS, "--losses")


@dataclass(frozen=True)
class Request:
    """What the user asks for. Whatever is left out is taken from the study already in `output`."""

    output: Path
    config_file: str = ""
    overrides: dict[str, Any] = field(default_factory=dict)
    test: str | None = None
    losses: Sequence[str] = ()
    seeds: int | None = None
    gpus_per_run: int | None = None
    val_share: float | None = None


@dataclass(frozen=True)
class Study:
    output: Path
    plan: Plan
    datasets: dict[str, Dataset]  # as `plan.scored_on`
    device: str

    @property
    def runs(self) -> list[Run]:
        return runs_of(self.plan, self.output)


def prepare_study(request: Request, *, trains_here: bool) -> Study:
    output = request.output.absolute()
    earlier = read_plan(output)
    _check_request(request, earlier)
    if earlier:
        earlier = _still_binding(earlier, request, output)

    config_file, overrides = request.config_file, request.overrides
    if earlier and not config_file:
        data_sets = {"DATASETS.TRAIN": earlier.train, "DATASETS.TEST": [earlier.scored_on["val"]]}
        config_file, overrides = earlier.config_file, earlier.overrides | data_sets | overrides
    if request.val_share:
        overrides = overrides | _split(JobRequest(config_file, overrides), request.val_share, output, earlier)
    family, earlier_arms = family_of(read_config(config_file)), earlier.arms if earlier else []
    arms = choose_arms(request.losses or (() if earlier else papers_losses(family)), family, earlier_arms)
    gpus_per_run = request.gpus_per_run or (earlier.gpus_per_run if earlier else 1)

    # A cluster's login node has no GPU, yet must print commands and build the report.
    elsewhere = {} if trains_here else {"MODEL.DEVICE": "cpu"}
    checked_before = {"GIOU.ALLOW_LEAKS": True} if earlier else {}
    jobs = [JobRequest(config_file, overrides | arm.overrides | elsewhere | checked_before) for arm in arms]
    stated, *_ = [job.stated_config() for job in jobs]  # every arm's settings are checked
    jobs[0].device(request.gpus_per_run or (gpus_per_run if gpus_per_run > 1 else None))
    if not stated.DATASETS.TRAIN or len(stated.DATASETS.TEST) != 1:
        raise UserError("A study needs labels to train on and one set to score on: pass --train and --val")
    cfg, data = resolve(
        jobs[0], gpus_per_run, classes=earlier.settings["GIOU.CLASS_NAMES"] if earlier else ()
    )
    kept = _former_defaults(earlier, config_file, overrides, cfg) if earlier else {}

    scored_on, datasets = {"val": cfg.DATASETS.TEST[0]}, {"val": data.test[cfg.DATASETS.TEST[0]]}
    if test := request.test or (earlier and earlier.scored_on.get("test")):
        scored_on["test"] = test if is_registered(test) else str(Path(test).absolute())
        datasets["test"] = load_dataset(test, cfg.GIOU.VAL_IMAGES, cfg.GIOU.CLASSES).with_classes(
            data.class_names
        )
        if not (earlier and "test" in earlier.digests) and not overrides.get("GIOU.ALLOW_LEAKS"):
            for role, others in {"--train": data.train, "--val": [datasets["val"]]}.items():
                for line in check_held_out(datasets["test"], others, role):
                    logger.warning("%s", line)
    _check_scorable(datasets)

    absolute = {key: flatten(cfg)[key] for key in PATH_SETTINGS}
    plan = Plan(
        config_file=str(Path(config_file).absolute()) if Path(config_file).is_file() else config_file,
        overrides={
            key: str(absolute.get(key, value))
            for key, value in overrides.items()
            if key not in ("DATASETS.TRAIN", "DATASETS.TEST")
        },
        train=list(cfg.DATASETS.TRAIN),
        scored_on=scored_on,
        images=cfg.GIOU.VAL_IMAGES,
        former_defaults={key: str(value) for key, value in kept.items()},
        arms=arms,
        seeds=max(request.seeds or 0, earlier.seeds if earlier else 0) or DEFAULT_SEEDS,
        gpus_per_run=gpus_per_run,
        settings=shared_settings(cfg) | kept,
        digests=_digests({"train": data.train} | {role: [d] for role, d in datasets.items()}),
    )
    if earlier:
        check_same_study(earlier, plan, output)
    return _checked(Study(output, plan, datasets, cfg.MODEL.DEVICE))


def _split(job: JobRequest, share: float, output: Path, earlier: Plan | None) -> dict[str, Any]:
    """One for all the runs."""
    cfg, begun = job.stated_config(), stored_sides(output) if earlier else None
    if not cfg.DATASETS.TRAIN or (earlier and not begun):
        raise UserError(f"--val {share:g} needs --train, and a study that begins with it")
    if earlier and list(cfg.DATASETS.TRAIN) == earlier.train:
        return {}
    datasets = [load_dataset(name, cfg.GIOU.IMAGES) for name in cfg.DATASETS.TRAIN]
    split = Split(cfg, datasets, share, output.parent, begun)
    output.mkdir(parents=True, exist_ok=True)
    return split.store(output)


def _former_defaults(
    earlier: Plan, config_file: str, overrides: dict[str, Any], cfg: CfgNode
) -> dict[str, Any]:
    """The study's settings that a later release has changed. Its remaining runs must be like its first."""
    path, today = find_config(config_file).resolve(), shared_settings(cfg)
    same_file = path == Path(earlier.config_file).resolve() or config_file == earlier.config_file
    shipped = same_file and is_shipped(path)
    return {
        key: value
        for key, value in (_BEFORE_THEY_WERE_KEYS | earlier.settings).items()
        if today.get(key, value) != value
        and (shipped or key in _CHOSEN_BY_RELEASE)
        and key not in overrides | earlier.overrides
    }


def _still_binding(plan: Plan, request: Request, output: Path) -> Plan | None:
    """The plan less what no run has acted on and the request replaces, so that a mistake can be put right."""
    started = [run for run in runs_of(plan, output) if run.folder.is_used()]
    if request.config_file and not started:
        return None
    if request.seeds and not request.config_file:
        plan = replace(plan, seeds=max((run.seed + 1 for run in started), default=0))
    if request.test and not any(run.detections("test") for run in started):
        plan = replace(
            plan,
            digests={role: digest for role, digest in plan.digests.items() if not role.startswith("test")},
        )
    return plan


def reopen_study(output: Path) -> Study:
    """A study as it was saved, to report on. Its config file and training data need not exist any more."""
    output = output.absolute()
    if (plan := read_plan(output)) is None:
        raise UserError(f"There is no study in {output}")
    images, classes = plan.images, plan.settings["GIOU.CLASS_NAMES"]
    datasets = {
        role: load_dataset(name, images, plan.settings.get("GIOU.CLASSES", "")).with_classes(classes)
        for role, name in plan.scored_on.items()
    }
    for role, dataset in datasets.items():
        if any(plan.digests.get(name, now) != now for name, now in _digests({role: [dataset]}).items()):
            raise UserError(f"The labels in {dataset.source} have changed since the study in {output} began")
    return _checked(Study(output, plan, datasets, "cpu"))


def _checked(study: Study) -> Study:
    for run in study.runs:
        run.check_belongs()
    return study


def _check_request(request: Request, earlier: Plan | None) -> None:
    for option, count in (("--seeds", request.seeds), ("--num-gpus", request.gpus_per_run)):
        if count is not None and count < 1:
            raise UserError(f"{option} must be 1 or more, not {count}")
    for key in request.overrides.keys() & _SET_BY.keys():
        raise UserError(f"The study sets {key} for each run: use {_SET_BY[key]} instead")
    if RunFolder(request.output).is_used():
        raise UserError(f"{request.output} holds a single run. Give the study an --output of its own.")
    if not request.config_file and not earlier:
        raise UserError(
            f"There is no study in {request.output}. To start one, name a config, such as "
            "--config-file GIoU/finetune/faster_rcnn_R_50_FPN_giou.yaml."
        )


def _check_scorable(datasets: dict[str, Dataset]) -> None:
    for role, dataset in datasets.items():
        if len(set(dataset.image_index[~(dataset.crowd | dataset.difficult)].tolist())) < 2:
            raise UserError(f"--{role} {dataset.source} needs at least two images with labelled objects")


def _digests(by_role: dict[str, list[Dataset]]) -> dict[str, str]:
    digests: dict[str, str] = {}
    for role, datasets in by_role.items():
        data = JobData(list(datasets[0].class_names), datasets, {})
        digests |= {role: data.digest, f"{role} images": data.images_digest}
    return digests
