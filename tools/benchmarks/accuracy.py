"""Time to accuracy: how soon our recipe reaches the AP that stock's DefaultTrainer has after a fixed time."""

import argparse
import math
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager

from benchmarks import our_sides, sides, stock_sides
from giou_rcnn.checkpoint.file import read_checkpoint
from giou_rcnn.checkpoint.weights import make_model
from giou_rcnn.config.files import load_config
from giou_rcnn.data import Dataset, read_dataset
from giou_rcnn.data.formats.coco import as_coco
from giou_rcnn.engine.validation import evaluate
from giou_rcnn.plugin.registration import register

CONFIG = "GIoU/quick_schedules/faster_rcnn_R_50_FPN_giou.yaml"
# Detectron2's own recipe, on that config's images and with its number of RoIs.
STOCK_RECIPE = {
    "GIOU.OPTIMIZER": "sgd",
    "SOLVER.WEIGHT_DECAY": 1e-4,
    "SOLVER.LR_SCHEDULER_NAME": "WarmupMultiStepLR",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": "smooth_l1",
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": False,
    "DATALOADER.FILTER_EMPTY_ANNOTATIONS": True,
}
SHARES = (1 / 10, 1 / 5, 1 / 3, 1 / 2, 1)  # of stock's time, tried in turn
_PROBE = 8  # steps that tell how many fit into the time


class Contest:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        train = read_dataset(args.train)
        self.val: Dataset = read_dataset(args.val).with_classes(train.class_names)
        (labels := folder / "train.json").write_bytes(
            as_coco(train, [str(Path(file).absolute()) for file in train.image_files])
        )
        self.weights = folder / "weights.pth"
        self.shared = {"DATASETS.TRAIN": [str(labels)], "DATASETS.TEST": [], "SEED": 0}
        self.shared |= {"MODEL.ROI_HEADS.NUM_CLASSES": len(train.class_names)}

    def config(self, settings: dict[str, object], steps: int) -> CfgNode:
        settings = self.shared | settings | {"SOLVER.MAX_ITER": steps}
        cfg = load_config(CONFIG, [word for pair in settings.items() for word in pair])
        cfg.MODEL.WEIGHTS = PathManager.get_local_path(cfg.MODEL.WEIGHTS)  # stock knows no hf://
        return cfg

    def started(self, cfg: CfgNode) -> sides.Starting:
        if cfg.GIOU.OPTIMIZER == "adamw":
            return our_sides.started_training(cfg, saved=self.weights)
        batches = our_sides.training_batches(cfg)
        files = [Path(file) for step in range(cfg.SOLVER.MAX_ITER + 2) for file in batches.files(step)]
        return sides.started(stock_sides.training, cfg, files, torch.float32, self.weights)

    def pace(self, settings: dict[str, object]) -> float:
        with self.started(self.config(settings, 1000)) as side:
            return side.seconds(_PROBE) / _PROBE

    def train(self, name: str, settings: dict[str, object], steps: int) -> tuple[float, float]:
        """The seconds of training, and the AP. A run that diverges has none."""
        cfg, start = self.config(settings, steps), time.perf_counter()
        try:
            with self.started(cfg) as side:
                seconds = side.first_step + side.seconds(steps - 1)
        except FloatingPointError:
            seconds, ap = time.perf_counter() - start, 0.0
            name += ", diverged"
        else:
            model = make_model(cfg, read_checkpoint(self.weights))
            ap = evaluate(cfg, model, self.val, None, with_loss=False)["bbox"]["AP"]
        print(f"| {name} | {steps} | {seconds:.0f} | {ap:.1f} |", flush=True)
        return seconds, ap


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmark.py accuracy", description=__doc__)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--val", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=15, help="for each of stock's runs")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.0025, 0.005, 0.01], help="stock's")
    parser.add_argument("--imagenet", default="hf://timm/resnet50.tv_in1k", help="where stock starts")
    args = parser.parse_args(argv)
    register()
    with TemporaryDirectory() as folder:
        contest = Contest(args, Path(folder))
        stock: dict[str, object] = STOCK_RECIPE | {"MODEL.WEIGHTS": args.imagenet}
        stock_steps = math.ceil(60 * args.minutes / contest.pace(stock))
        print("| Side | Steps | Seconds | AP |\n|---|---|---|---|")
        runs = [
            contest.train(f"Stock at {rate:g}", stock | {"SOLVER.BASE_LR": rate}, stock_steps)
            for rate in args.rates
        ]
        (stock_seconds, goal), pace = max(runs, key=lambda run: run[1]), contest.pace({})
        for share in SHARES:
            steps = max(2, int(share * stock_seconds / pace))
            seconds, ap = contest.train("Ours", {}, steps)
            if ap >= goal:
                sooner, fewer = stock_seconds / seconds, stock_steps / steps
                print(f"{sooner:.1f}x sooner: {fewer:.1f}x by the recipe, {sooner / fewer:.1f}x by the step")
                return
        print("We do not reach stock's AP in its time.")
