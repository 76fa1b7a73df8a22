"""What `giou-rcnn train` does: check everything first, then train or score."""

import logging
import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng

from giou_rcnn.compat import refuse_missing_extension
from giou_rcnn.config import (
    apply_settings,
    default_config,
    flatten,
    names_device,
    read_config,
    read_settings,
    settle,
)
from giou_rcnn.engine import settings
from giou_rcnn.engine.batches import TrainingBatches
from giou_rcnn.engine.catalog import is_registered
from giou_rcnn.engine.checkpoint import Checkpoint
from giou_rcnn.engine.console import JobLog, job_log
from giou_rcnn.engine.devices import refuse_missing_gpu, tune_own_process
from giou_rcnn.engine.job_data import JobData, fit_config, read_job_data
from giou_rcnn.engine.precision import compute_dtype, inference_dtype
from giou_rcnn.engine.processes import on_main
from giou_rcnn.engine.resuming import checkpoint_to_resume, reconcile
from giou_rcnn.engine.run_folder import RunFolder, new_numbered_folder, read_trained
from giou_rcnn.engine.stopping import on_stop_signal, stop_now
from giou_rcnn.engine.trainer import Trainer
from giou_rcnn.engine.training_run import TrainingRun
from giou_rcnn.engine.validation import Results, evaluate_all, in_stock_shape
from giou_rcnn.engine.weights import make_model
from giou_rcnn.errors import UserError
from giou_rcnn.families import family_of
from giou_rcnn.files import write_json
from giou_rcnn.metrics import format_results

logger = logging.getLogger(__name__)

PATH_SETTINGS = ("GIOU.IMAGES", "GIOU.VAL_IMAGES", "MODEL.WEIGHTS")


@dataclass(frozen=True)
class Job:
    config_file: str = ""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    resume: bool = False
    eval_only: bool = False

    def config(self) -> CfgNode:
        """The config file, or else the one stored with the run or the weights, under the overrides."""
        cfg = read_config(self.config_file) if self.config_file else self._stored_config()
        apply_settings(cfg, self.overrides)
        # Absolute, so that the stored config serves from any working directory.
        for role in ("TRAIN", "TEST"):
            names = cfg.DATASETS[role]
            cfg.DATASETS[role] = tuple(n if is_registered(n) else str(Path(n).absolute()) for n in names)
        paths = {key: value for key in PATH_SETTINGS if (value := flatten(cfg)[key]) and "://" not in value}
        apply_settings(cfg, {key: str(Path(path).absolute()) for key, path in paths.items()})
        settle(cfg)
        settings.check_settings(cfg, self.overrides)
        return cfg

    def device(self, num_gpus: int | None) -> str:
        """Where the job will run. `num_gpus` is what the command asks for, if it does."""
        device = self.config().MODEL.DEVICE
        in_file = self.config_file and names_device(read_settings(self.config_file))
        if device == "cpu" and not in_file and "MODEL.DEVICE" not in self.overrides:
            refuse_missing_gpu(num_gpus)
        return device

    def _stored_config(self) -> CfgNode:
        output = self.overrides.get("OUTPUT_DIR", default_config().OUTPUT_DIR)
        cfg = None
        if self.eval_only and "MODEL.WEIGHTS" in self.overrides:
            cfg = read_trained(self.overrides["MODEL.WEIGHTS"]).config
        elif self.resume or self.eval_only:
            cfg = RunFolder(output).read_config()
        if cfg is None:
            raise UserError(
                "Name a config, such as --config-file GIoU/finetune/faster_rcnn_R_50_FPN_giou.yaml. "
                "Only --resume and --eval-only can do without, given the OUTPUT_DIR of a run."
            )
        cfg.OUTPUT_DIR = output
        if self.eval_only and "DATASETS.TEST" in self.overrides:
            cfg.GIOU.VAL_IMAGES = ""  # that was the folder of other labels
        return cfg

    def __call__(self) -> Results:
        """Do the job on this process, and return the content of results.json."""
        # As a container's first process, we would ignore SIGTERM without a handler.
        with on_stop_signal(stop_now), job_log(comm.is_main_process()) as log, ExitStack() as held:
            cfg = DefaultTrainer.auto_scale_workers(self.config(), comm.get_world_size())
            torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
            # cuDNN's fastest gradients add in no fixed order, and a resumed run would then differ.
            torch.backends.cudnn.deterministic = not cfg.CUDNN_BENCHMARK
            tune_own_process(cfg)
            dtype = inference_dtype(cfg) if self.eval_only else compute_dtype(cfg)
            precision = str(dtype).removeprefix("torch.")
            logger.info("Device: %d x %s, %s", comm.get_world_size(), cfg.MODEL.DEVICE, precision)
            try:
                folder, results = (self._score if self.eval_only else self._train)(cfg, log, held)
            except torch.OutOfMemoryError as error:
                raise UserError(
                    "The GPU ran out of memory. Raise GIOU.ACCUMULATION_STEPS, which splits a batch into "
                    "passes, and add --resume. If evaluation failed, lower INPUT.MIN_SIZE_TEST."
                ) from error
            if comm.is_main_process():
                _report(folder, results)
            return in_stock_shape(results)

    def _train(self, cfg: CfgNode, log: JobLog, held: ExitStack) -> tuple[RunFolder, dict[str, Results]]:
        if not cfg.DATASETS.TRAIN:
            raise UserError("There is nothing to train on: pass --train with a COCO json or a VOC split file")
        refuse_missing_extension(cfg, training=True)
        folder = RunFolder(cfg.OUTPUT_DIR)
        on_main(lambda: held.enter_context(folder.locked()))
        resumed = on_main(lambda: checkpoint_to_resume(folder, self.resume))
        start = resumed or on_main(lambda: read_trained(cfg.MODEL.WEIGHTS) if cfg.MODEL.WEIGHTS else None)
        trained = start.config if start else None
        if cfg.SEED < 0:
            cfg.SEED = trained.SEED if resumed and trained else on_main(lambda: secrets.randbelow(2**31))
        if trained:
            settings.take_input_settings(cfg, trained, self.overrides)
        known_classes = trained.GIOU.CLASS_NAMES if trained else []
        data = read_job_data(cfg, cfg.DATASETS.TRAIN, known_classes, may_change_classes=True)
        self._fit(cfg, data, trained if resumed else None)
        if resumed:
            reconcile(cfg, data, resumed)

        seed_all_rng(cfg.SEED)
        model = make_model(cfg, start, fine_tune=not resumed)
        with settings.blaming_settings("set up training"):
            trainer = Trainer(cfg, model, TrainingBatches(cfg, data.train))
        if resumed:
            trainer.restore(resumed)
            logger.info("Resuming after step %d of %d", resumed.steps, cfg.SOLVER.MAX_ITER)
        del start, resumed
        family, values = family_of(cfg), flatten(cfg)
        logger.info(
            "Box loss: %s, weight %g. Seed: %d", values[family.loss], values[family.loss_weight], cfg.SEED
        )

        _open(folder, cfg, log)
        if trainer.steps < cfg.SOLVER.MAX_ITER:
            on_main(folder.reopen)
        return folder, TrainingRun(trainer, data, folder).run()

    def _score(self, cfg: CfgNode, log: JobLog, held: ExitStack) -> tuple[RunFolder, dict[str, Results]]:
        if not cfg.DATASETS.TEST:
            raise UserError("There is nothing to score on: pass --val with a COCO json or a VOC split file")
        run = RunFolder(cfg.OUTPUT_DIR)
        checkpoint = on_main(lambda: self._weights_to_score(cfg, run))
        cfg.MODEL.WEIGHTS = checkpoint.source
        if checkpoint.config:
            settings.take_model_settings(cfg, checkpoint.config, self.overrides)
            data = read_job_data(cfg, [], checkpoint.config.GIOU.CLASS_NAMES, may_change_classes=False)
        else:
            # Stock's checkpoints have no class names: those of the training labels, if named, give the order.
            own_labels = [name for name in cfg.DATASETS.TRAIN if not is_registered(name)]
            data = read_job_data(cfg, own_labels, [], may_change_classes=False)
            logger.info("The weights name no classes, so the labels' order is taken to be theirs")
        self._fit(cfg, data)
        model = make_model(cfg, checkpoint)

        def claim_folder() -> RunFolder:
            folder = RunFolder(new_numbered_folder(run.path, "eval")) if run.is_used() else run
            held.enter_context(folder.locked())
            return folder

        folder = on_main(claim_folder)
        _open(folder, cfg, log)
        return folder, evaluate_all(cfg, model, data.test, folder.path)

    def _weights_to_score(self, cfg: CfgNode, run: RunFolder) -> Checkpoint:
        """The run's own, unless the command names others."""
        named, stored = "MODEL.WEIGHTS" in self.overrides, run.read_config()
        if named and self.config_file and stored and stored.MODEL.WEIGHTS == cfg.MODEL.WEIGHTS:
            logger.warning(  # the training command, repeated with --eval-only
                "MODEL.WEIGHTS is what this run began from, so its trained weights are scored. "
                "To score those, set another OUTPUT_DIR."
            )
            named = False
        checkpoint = None if named else run.latest_checkpoint()
        if checkpoint is None and (not cfg.MODEL.WEIGHTS or (not named and run.metrics.exists())):
            raise UserError(
                f"There is no checkpoint in {run.path}: set OUTPUT_DIR to a run, or name MODEL.WEIGHTS"
            )
        return checkpoint or read_trained(cfg.MODEL.WEIGHTS)

    def _fit(self, cfg: CfgNode, data: JobData, resumed: CfgNode | None = None) -> None:
        """Suit the config to the data, except where the user has chosen, now or before."""
        chosen = set(self.overrides)
        if resumed and resumed.TEST.DETECTIONS_PER_IMAGE == cfg.TEST.DETECTIONS_PER_IMAGE:
            chosen.add("TEST.DETECTIONS_PER_IMAGE")
        fit_config(cfg, data, chosen)
        if resumed and "INPUT.MASK_FORMAT" not in chosen:
            cfg.INPUT.MASK_FORMAT = resumed.INPUT.MASK_FORMAT


def _open(folder: RunFolder, cfg: CfgNode, log: JobLog) -> None:
    on_main(lambda: folder.write_config(cfg))
    if comm.is_main_process():
        log.write_to(folder.log)
    logger.debug("Config:\n%s", cfg.dump())


def _report(folder: RunFolder, results: dict[str, Results]) -> None:
    write_json(folder.results, in_stock_shape(results))
    for name, scores in results.items():
        table = (
            format_results(scores) if "bbox" in scores else "It has no labels, so only detections are saved."
        )
        logger.info("\n%s\n%s\n", name, table)
    logger.info("Saved in %s", folder.path)
