"""Stock Detectron2's side of the training benchmark. Its process loads nothing of giou_rcnn's."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, build_detection_train_loader, get_detection_dataset_dicts
from detectron2.data.datasets import load_coco_json
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage
from detectron2.utils.file_io import PathManager

from benchmarks.sides import Steps, saving

PathManager.set_logging(False)  # iopath's telemetry fails with a traceback


def _as_stock(cfg: CfgNode) -> CfgNode:
    cfg = cfg.clone()
    cfg.defrost()
    cfg.SOLVER.CLIP_GRADIENTS.ENABLED = False  # stock's is slow, and off by default
    cfg.MODEL.ROI_HEADS.NAME = cfg.MODEL.ROI_HEADS.NAME.replace("GIoU", "Standard")
    return cfg


def training(cfg: CfgNode, files: Sequence[Path], dtype: torch.dtype, saved: Path | None = None) -> Steps:
    """DefaultTrainer, on the images that our side draws, in the same order."""
    cfg = _as_stock(cfg)
    DatasetCatalog.register("benchmark", lambda: load_coco_json(cfg.DATASETS.TRAIN[0], "", "benchmark"))
    by_name = {
        Path(record["file_name"]).name: record
        for record in get_detection_dataset_dicts("benchmark", filter_empty=False)
    }

    class InOrder(DefaultTrainer):
        @classmethod
        def build_train_loader(cls, cfg: CfgNode) -> Any:
            records = [by_name[file.name] | {"file_name": str(file)} for file in files]
            sampler = torch.utils.data.SequentialSampler(records)
            return build_detection_train_loader(
                cfg, dataset=records, sampler=sampler, aspect_ratio_grouping=False
            )

        def build_writers(self) -> list[Any]:
            return []

    reduced, on_gpu = dtype != torch.float32, cfg.MODEL.DEVICE != "cpu"
    cfg.SOLVER.AMP.ENABLED = reduced and on_gpu
    seed_all_rng(cfg.SEED)
    with TemporaryDirectory() as cfg.OUTPUT_DIR, EventStorage():
        trainer = InOrder(cfg)
        trainer.resume_or_load(resume=False)
        if reduced and not on_gpu:  # stock's AMP trainer needs CUDA
            trainer.model.forward = torch.autocast("cpu", dtype)(trainer.model.forward)
        with saving(trainer.model, saved):
            yield
            while True:
                trainer.run_step()
                trainer.scheduler.step()
                yield


def inference(cfg: CfgNode, files: Sequence[Path]) -> Steps:
    cfg = _as_stock(cfg)
    cfg.DATASETS.TEST = ("benchmark",)
    predictor = DefaultPredictor(cfg)
    yield
    for file in itertools.cycle(files):
        predictor(read_image(str(file), "BGR"))["instances"].to("cpu")
        yield
