"""giou_rcnn's side of the training benchmark."""

import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from detectron2 import solver
from detectron2.config import CfgNode
from detectron2.utils.env import seed_all_rng

from benchmarks import sides
from benchmarks.sides import Steps
from giou_rcnn import speed
from giou_rcnn.checkpoint.run_folder import read_trained
from giou_rcnn.checkpoint.weights import make_model
from giou_rcnn.cli import space_out_full_collections
from giou_rcnn.cli.restart import tuned_environment
from giou_rcnn.engine.devices import tune_own_process
from giou_rcnn.engine.trainer import Trainer
from giou_rcnn.loading.batches import TrainingBatches
from giou_rcnn.loading.job_data import read_job_data
from giou_rcnn.loading.loader import load
from giou_rcnn.plugin.registration import register
from giou_rcnn.predict.predictor import Predictor
from giou_rcnn.speed import patching
from giou_rcnn.speed.cpu import winograd

PARTS = (*speed.REWRITES, "winograd", "allocator", "optimizer")


def training_batches(cfg: CfgNode) -> TrainingBatches:
    return TrainingBatches(cfg, read_job_data(cfg, cfg.DATASETS.TRAIN, [], may_change_classes=True).train)


def started_training(cfg: CfgNode, without: str = "", saved: Path | None = None) -> sides.Starting:
    """In the environment that tools/train_net.py gives itself."""
    environment = os.environ if without == "allocator" else tuned_environment(os.environ)
    return sides.started(
        training, cfg, without, saved, environment=environment, before_imports=space_out_full_collections
    )


def training(cfg: CfgNode, without: str = "", saved: Path | None = None) -> Steps:
    """The calls that tools/train_net.py makes, leaving out one of PARTS if asked to."""
    register()
    if without != "allocator":
        tune_own_process(cfg)
    torch.backends.cudnn.deterministic = not cfg.CUDNN_BENCHMARK
    if without == "winograd":
        winograd.FEWEST_CHANNELS = sys.maxsize
    if without == "optimizer":
        speed.build_optimizer = solver.build_optimizer
    seed_all_rng(cfg.SEED)
    plain = cfg.clone()
    plain.GIOU.ACCELERATE = False
    model = make_model(plain, read_trained(cfg.MODEL.WEIGHTS), fine_tune=True)
    speed.accelerate(model, [name for name in speed.REWRITES if name != without])
    trainer = Trainer(cfg, model, training_batches(cfg))
    with (
        load(
            trainer.batches, range(cfg.SOLVER.MAX_ITER), cfg.DATALOADER.NUM_WORKERS, cfg.MODEL.DEVICE
        ) as batches,
        trainer.storage,
        sides.saving(model, saved),
    ):
        yield
        for batch in batches:
            trainer.step(batch)
            yield


def inference(cfg: CfgNode, files: Sequence[Path], folded: bool = True) -> Steps:
    if not folded:
        patching.KNOWN_PACKAGES = ()
    overrides = [
        "MODEL.DEVICE",
        cfg.MODEL.DEVICE,
        "GIOU.ACCELERATE",
        True,
        "GIOU.PRECISION",
        cfg.GIOU.PRECISION,
    ]
    overrides += [
        "INPUT.MIN_SIZE_TEST",
        cfg.INPUT.MIN_SIZE_TEST,
        "INPUT.MAX_SIZE_TEST",
        cfg.INPUT.MAX_SIZE_TEST,
    ]
    predictor = Predictor(cfg.MODEL.WEIGHTS, cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST, overrides)
    tune_own_process(predictor.cfg)  # as `predict` does
    yield
    for file in itertools.cycle(files):
        predictor(file)
        yield
