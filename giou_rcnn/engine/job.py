"""What `giou-rcnn train` does: check everything first, then train or score."""

import logging
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng

from giou_rcnn.checkpoint.file import Checkpoint
from giou_rcnn.checkpoint.run_folder import RunFolder, ending_of, new_numbered_folder, read_trained
from giou_rcnn.checkpoint.status import recording_status
from giou_rcnn.checkpoint.weights import make_model
from giou_rcnn.config.checks import blaming_settings
from giou_rcnn.config.overrides import flatten
from giou_rcnn.engine.choices import completed
from giou_rcnn.engine.devices import tune_own_process
from giou_rcnn.engine.distributed import on_main
from giou_rcnn.engine.ending import Ending, write_ending
from giou_rcnn.engine.log import JobLog, job_log
from giou_rcnn.engine.loop import TrainingLoop
from giou_rcnn.engine.request import JobRequest
from giou_rcnn.engine.resolving import resolve
from giou_rcnn.engine.resuming import checkpoint_to_resume
from giou_rcnn.engine.trainer import Trainer
from giou_rcnn.engine.validation import evaluate_all
from giou_rcnn.errors import UserError
from giou_rcnn.families import family_of
from giou_rcnn.loading.batches import TrainingBatches
from giou_rcnn.modeling.extension import refuse_missing_extension
from giou_rcnn.outputs import locked
from giou_rcnn.signals import on_stop_signal, stop_now
from giou_rcnn.speed.precision import compute_dtype, inference_dtype

logger = logging.getLogger(__name__)


def run_job(request: JobRequest) -> Path:
    """Do the job on this process, and return the folder that has its results."""
    # As a container's first process, we would ignore SIGTERM without a handler.
    with on_stop_signal(stop_now), job_log(comm.is_main_process()) as log, ExitStack() as held:
        if not request.eval_only:
            gets_folder = request.leaves_config_open() and "OUTPUT_DIR" not in request.overrides
            request = on_main(partial(completed, request))
            if gets_folder and comm.is_main_process():
                held.callback(_remove_if_unused, RunFolder(request.overrides["OUTPUT_DIR"]))
        stated = request.stated_config()
        _prepare_device(stated, inference_dtype(stated) if request.eval_only else compute_dtype(stated))
        if request.owns_process:
            tune_own_process(stated)
        try:
            ending = (_score if request.eval_only else _train)(request, stated, log, held)
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The GPU ran out of memory. Raise GIOU.ACCUMULATION_STEPS, which splits a batch into "
                "micro-batches, and add --resume. If evaluation failed, lower INPUT.MIN_SIZE_TEST."
            ) from error
        if comm.is_main_process():
            write_ending(ending)
        return ending.folder.path.absolute()


def _remove_if_unused(folder: RunFolder) -> None:
    """A refused job leaves no gap in the runs' numbers."""
    if not folder.is_used() and not folder.log.exists():
        shutil.rmtree(folder.path)


def _prepare_device(cfg: CfgNode, dtype: torch.dtype) -> None:
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    # cuDNN's fastest gradients add in no fixed order, and a resumed run would then differ.
    torch.backends.cudnn.deterministic = not cfg.CUDNN_BENCHMARK
    logger.info(
        "Device: %d x %s, %s", comm.get_world_size(), cfg.MODEL.DEVICE, str(dtype).removeprefix("torch.")
    )


def _train(request: JobRequest, stated: CfgNode, log: JobLog, held: ExitStack) -> Ending:
    if not stated.DATASETS.TRAIN:
        raise UserError("There is nothing to train on: name labels with --train")
    refuse_missing_extension(stated, training=True)
    folder = RunFolder(stated.OUTPUT_DIR)
    on_main(lambda: held.enter_context(locked(folder.path)))
    log.place_for_faults = folder.log
    resumed = on_main(lambda: checkpoint_to_resume(folder, request.resume))
    earlier = on_main(folder.read_config) or (resumed.config if resumed else None)
    start = resumed or on_main(lambda: read_trained(stated.MODEL.WEIGHTS) if stated.MODEL.WEIGHTS else None)
    cfg, data = resolve(request, comm.get_world_size(), start, resuming=bool(resumed))

    seed_all_rng(cfg.SEED)
    model = make_model(cfg, start, fine_tune=not resumed)
    with blaming_settings("set up training"):
        trainer = Trainer(cfg, model, TrainingBatches(cfg, data.train))
    if resumed:
        trainer.restore(resumed)
        logger.info("Resuming after step %d of %d", resumed.steps, cfg.SOLVER.MAX_ITER)
    del start, resumed
    loss, values = family_of(cfg).box_loss, flatten(cfg)
    logger.info("Box loss: %s, weight %g. Seed: %d", values[loss.key], values[loss.weight_key], cfg.SEED)
    logger.info("Optimiser: %s, at a rate of %.3g", cfg.GIOU.OPTIMIZER, cfg.SOLVER.BASE_LR)

    earlier_ending = ending_of(earlier, data.test.values()) if earlier else None
    on_main(lambda: folder.claim(ending_of(cfg, data.test.values()), earlier_ending))
    _open(folder, cfg, log, held)
    if earlier_ending and trainer.steps < cfg.SOLVER.MAX_ITER:
        on_main(lambda: folder.reopen(earlier_ending))
    return Ending(folder, cfg, data, TrainingLoop(trainer, data, folder).run())


def _score(request: JobRequest, stated: CfgNode, log: JobLog, held: ExitStack) -> Ending:
    if not stated.DATASETS.TEST:
        raise UserError("There is nothing to score on: name labels with --val")
    run = RunFolder(stated.OUTPUT_DIR)
    checkpoint = on_main(lambda: _weights_to_score(request, stated, run))
    cfg, data = resolve(request, comm.get_world_size(), checkpoint)
    model = make_model(cfg, checkpoint)

    def claim_folder() -> RunFolder:
        ending = ending_of(cfg, data.test.values())
        taken = run.is_used() or any((run.path / name).exists() for name in (*ending, run.status.name))
        folder = RunFolder(new_numbered_folder(run.path, "eval")) if taken else run
        held.enter_context(locked(folder.path))
        folder.claim(ending, None)
        return folder

    folder = on_main(claim_folder)
    _open(folder, cfg, log, held)
    return Ending(folder, cfg, data, evaluate_all(cfg, model, data.test, folder.path))


def _weights_to_score(request: JobRequest, stated: CfgNode, run: RunFolder) -> Checkpoint:
    """The run's own, unless the command names others."""
    named, stored = "MODEL.WEIGHTS" in request.overrides, run.read_config()
    if named and request.config_file and stored and stored.MODEL.WEIGHTS == stated.MODEL.WEIGHTS:
        logger.warning(  # the training command, repeated with --eval-only
            "MODEL.WEIGHTS is what this run began from, so its trained weights are scored. "
            "To score those, set another OUTPUT_DIR."
        )
        named = False
    checkpoint = None if named else run.latest_checkpoint()
    if checkpoint is None and (not stated.MODEL.WEIGHTS or (not named and run.metrics.exists())):
        raise UserError(
            f"There is no checkpoint in {run.path}: set OUTPUT_DIR to a run, or name MODEL.WEIGHTS"
        )
    return checkpoint or read_trained(stated.MODEL.WEIGHTS)


def _open(folder: RunFolder, cfg: CfgNode, log: JobLog, held: ExitStack) -> None:
    on_main(lambda: folder.write_config(cfg))
    held.enter_context(recording_status(folder, comm.get_rank()))
    if folder.config.exists():  # another machine may not have the folder
        log.write_to(folder.log)
    logger.debug("Config:\n%s", cfg.dump())
