"""The two sides of the training benchmark: stock Detectron2 and giou_rcnn, each in a process of its own.

They cannot share one: giou_rcnn tunes the whole process's allocator, and peak memory is the process's.
"""

import dataclasses
import itertools
import logging
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
from detectron2 import solver
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, build_detection_train_loader, get_detection_dataset_dicts
from detectron2.data.datasets import load_coco_json
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.modeling import GeneralizedRCNN
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage

from giou_rcnn import register, speed
from giou_rcnn.cli.restart import tuned_environment
from giou_rcnn.engine.batches import TrainingBatches
from giou_rcnn.engine.job_data import read_job_data
from giou_rcnn.engine.loader import load
from giou_rcnn.engine.predictor import Predictor
from giou_rcnn.engine.run_folder import read_trained
from giou_rcnn.engine.trainer import Trainer, compute_dtype, in_precision
from giou_rcnn.engine.weights import make_model
from giou_rcnn.speed import winograd
from giou_rcnn.speed.audit import count_syncs

PARTS = (*speed.REWRITES, "winograd", "allocator", "optimizer")

Steps = Generator[None, None, None]


def training_batches(cfg: CfgNode) -> TrainingBatches:
    return TrainingBatches(cfg, read_job_data(cfg, cfg.DATASETS.TRAIN, [], may_change_classes=True).train)


def our_training(cfg: CfgNode, without: str = "") -> Steps:
    """The calls that tools/train_net.py makes, leaving out one of PARTS if asked to."""
    if without != "allocator":
        speed.tune_process()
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
        load(trainer.batches, range(cfg.SOLVER.MAX_ITER), cfg.DATALOADER.NUM_WORKERS) as batches,
        trainer.storage,
    ):
        yield
        for batch in batches:
            trainer.step(batch)
            yield


def _as_stock(cfg: CfgNode) -> CfgNode:
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.ROI_HEADS.NAME = cfg.MODEL.ROI_HEADS.NAME.replace("GIoU", "Standard")
    return cfg


def stock_training(cfg: CfgNode, files: Sequence[Path]) -> Steps:
    """DefaultTrainer, on the images that our side draws, in the same order."""
    cfg = _as_stock(cfg)
    labels, folder = cfg.DATASETS.TRAIN[0], str(files[0].parent)
    DatasetCatalog.register("benchmark", lambda: load_coco_json(labels, folder, "benchmark"))
    by_name = {
        Path(record["file_name"]).name: record
        for record in get_detection_dataset_dicts("benchmark", filter_empty=False)
    }

    class InOrder(DefaultTrainer):
        @classmethod
        def build_train_loader(cls, cfg: CfgNode) -> Any:
            records = [by_name[file.name] for file in files]
            sampler = torch.utils.data.SequentialSampler(records)
            return build_detection_train_loader(
                cfg, dataset=records, sampler=sampler, aspect_ratio_grouping=False
            )

        def build_writers(self) -> list[Any]:
            return []

    reduced, on_gpu = compute_dtype(cfg) != torch.float32, cfg.MODEL.DEVICE != "cpu"
    cfg.SOLVER.AMP.ENABLED = reduced and on_gpu
    seed_all_rng(cfg.SEED)
    with TemporaryDirectory() as cfg.OUTPUT_DIR, EventStorage():
        trainer = InOrder(cfg)
        trainer.resume_or_load(resume=False)
        if reduced and not on_gpu:  # stock's AMP trainer needs CUDA
            trainer.model.forward = torch.autocast("cpu", compute_dtype(cfg))(trainer.model.forward)
        yield
        while True:
            trainer.run_step()
            trainer.scheduler.step()
            yield


def our_inference(cfg: CfgNode, files: Sequence[Path]) -> Steps:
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
    yield
    for file in itertools.cycle(files):
        predictor(file)
        yield


def stock_inference(cfg: CfgNode, files: Sequence[Path]) -> Steps:
    cfg = _as_stock(cfg)
    cfg.DATASETS.TEST = ("benchmark",)
    predictor = DefaultPredictor(cfg)
    yield
    for file in itertools.cycle(files):
        with in_precision(cfg):
            predictor(read_image(str(file), "BGR"))["instances"].to("cpu")
        yield


_steps: Steps  # of the side that this process runs


def _start(side: Callable[..., Steps], cfg: CfgNode, *args: Any) -> None:
    global _steps
    register()
    logging.disable(logging.WARNING)
    _steps = side(cfg, *args)
    next(_steps)


def _advance(steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        next(_steps)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _syncs() -> int:
    def forget_the_loader(module: torch.nn.Module, _: Any) -> None:
        if isinstance(module, GeneralizedRCNN):  # the batch was made on the host, where nothing waits
            counts.clear()

    with count_syncs() as counts, torch.nn.modules.module.register_module_forward_pre_hook(forget_the_loader):
        next(_steps)
    return counts.total()


def _peak_megabytes() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**20
    # Not getrusage, whose peak a process inherits from its parent.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10


def _stop() -> None:
    _steps.close()


@dataclasses.dataclass
class Side:
    process: ProcessPoolExecutor
    start_up: float = 0
    first_step: float = 0

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        result = self.process.submit(function, *args).result()
        time.sleep(0.25)  # OpenMP's idle threads spin for 0.2 s, which would slow the other side
        return result

    def seconds(self, steps: int) -> float:
        return self.call(_advance, steps)

    def syncs(self) -> int:
        return self.call(_syncs)

    def peak_megabytes(self) -> float:
        return self.call(_peak_megabytes)


@contextmanager
def started(side: Callable[..., Steps], cfg: CfgNode, *args: Any) -> Iterator[Side]:
    """A fresh process that has built its side and taken one step."""
    start = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        restarts = side is our_training and args != ("allocator",)  # as tools/train_net.py does
        with mock.patch.dict(os.environ, tuned_environment(os.environ) if restarts else {}):
            process.submit(_start, side, cfg, *args).result()
        running = Side(process, start_up=time.perf_counter() - start)
        running.first_step = running.seconds(1)
        yield running
        running.call(_stop)
