"""Time training and inference beside stock's DefaultTrainer and DefaultPredictor, taking turns."""

import argparse
import copy
import itertools
import os
import platform
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager

from benchmarks import our_sides, sides, stock_sides
from benchmarks.audit import losses_and_gradients, relative_errors
from giou_rcnn.checkpoint.run_folder import read_trained
from giou_rcnn.checkpoint.weights import make_model
from giou_rcnn.config.files import load_config
from giou_rcnn.config.overrides import apply_settings, flatten
from giou_rcnn.loading.catalog import load_dataset
from giou_rcnn.modeling.pretrained import NEEDED_SETTINGS
from giou_rcnn.plugin.registration import register
from giou_rcnn.speed import accelerate
from giou_rcnn.speed.precision import PRECISIONS, compute_dtype, resolve_precision

CASES = {
    "faster-quick": "GIoU/quick_schedules/faster_rcnn_R_50_FPN_giou.yaml",
    "mask-quick": "GIoU/quick_schedules/mask_rcnn_R_50_FPN_giou.yaml",
    "faster-800": "GIoU/COCO-Detection/faster_rcnn_R_50_FPN_giou_1x.yaml",
    "mask-800": "GIoU/COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_giou_1x.yaml",
}
PARTS = ("equality", "training", "inference", "shares")
# Stock keeps boxes and some losses in fp32, even in a float64 model.
EQUALITY_TOLERANCE = 1e-4


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmark.py training", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a COCO json with masks and COCO's 80 classes")
    add("--runs", type=Path, nargs="+", default=[], help="trained runs, for inference on their own --val")
    add("--weights", default="hf://timm/resnet50.tv_in1k", help="where training starts")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--shares-of", choices=CASES, default="mask-quick", help="the case to time without each rewrite")
    add("--batches", type=int, nargs="+", help="batch sizes (default: 2, and 16 on CUDA)")
    add("--turns", type=int, default=3, help="timed turns of each side")
    add(
        "--precisions", nargs="+", choices=PRECISIONS, help="default: fp32, and the one that `auto` trains in"
    )
    add("--warm-up", type=int, help="untimed training steps at a batch of 2 (default: 0, and 150 on CUDA)")
    add("--set", nargs="+", default=[], metavar="KEY VALUE", help="config overrides for both sides")
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    args.batches = args.batches or ([2] if args.device == "cpu" else [2, 16])
    args.precisions = args.precisions or _precisions(args.device)
    if args.warm_up is None:  # cuDNN chooses kernels for each new shape, on both sides
        args.warm_up = 150 if args.device == "cuda" else 0
    return args


def _config(args: argparse.Namespace, case: str, batch: int = 2, precision: str = "fp32") -> CfgNode:
    overrides = ["MODEL.WEIGHTS", args.weights, "MODEL.DEVICE", args.device, "GIOU.PRECISION", precision]
    overrides += ["DATASETS.TRAIN", [str(args.data.absolute())], "DATASETS.TEST", [], "SEED", 0, *args.set]
    overrides += ["GIOU.OPTIMIZER", "sgd", "MODEL.ROI_HEADS.JITTERED_PROPOSALS", 0]  # as stock must
    cfg = load_config(CASES[case], [*overrides, "SOLVER.IMS_PER_BATCH", batch, "SOLVER.BASE_LR", batch / 800])
    if args.device == "cpu":  # workers would load during the other side's turn, off the clock
        cfg.DATALOADER.NUM_WORKERS = 0
    cfg.INPUT.MASK_FORMAT = load_dataset(cfg.DATASETS.TRAIN[0], "").mask_format
    start = read_trained(cfg.MODEL.WEIGHTS)
    if start.config:
        apply_settings(cfg, {key: flatten(start.config)[key] for key in NEEDED_SETTINGS})
    # Both sides read the same file, since stock alone knows neither hf:// nor run folders.
    cfg.MODEL.WEIGHTS = PathManager.get_local_path(start.source)
    return cfg


def _precisions(device: str) -> list[str]:
    """fp32, and the default for training where that is something else."""
    return [
        name
        for name, dtype in PRECISIONS.items()
        if dtype in (torch.float32, resolve_precision("auto", device))
    ]


def _steps_per_turn(cfg: CfgNode) -> int:
    return 40 if cfg.MODEL.DEVICE == "cuda" else 1 if cfg.INPUT.MIN_SIZE_TEST >= 600 else 3


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _print_header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    _print_row(*columns)
    _print_row(*["---"] * len(columns))


def _check_equality(args: argparse.Namespace) -> None:
    cfg = _config(args, "mask-quick")
    cfg.GIOU.ACCELERATE = False
    torch.manual_seed(0)
    stock = make_model(cfg, read_trained(cfg.MODEL.WEIGHTS), fine_tune=True).double()
    batch = our_sides.training_batches(cfg)[0][0]
    actual = losses_and_gradients(accelerate(copy.deepcopy(stock)), batch)
    errors = relative_errors(actual, losses_and_gradients(stock, batch))
    worst = max(errors, key=errors.__getitem__)
    print(f"\nLargest float64 error in {len(errors)} losses and gradients: {errors[worst]:.1e} ({worst})")
    if not all(error < EQUALITY_TOLERANCE for error in errors.values()):
        raise SystemExit("The accelerated model differs from stock.")


def _time_training(args: argparse.Namespace, case: str, batch: int) -> None:
    """All precisions take turns together, since our default is also compared with stock's, which is fp32."""
    configs = {name: _config(args, case, batch, name) for name in args.precisions}
    first = configs[args.precisions[0]]
    steps, batches = _steps_per_turn(first), our_sides.training_batches(first)
    warm_up = args.warm_up * 2 // batch  # as many images at any batch size
    files = [Path(file) for step in range(warm_up + args.turns * steps + 2) for file in batches.files(step)]
    with ExitStack() as stack:
        running = [
            stack.enter_context(side)
            for cfg in configs.values()
            for side in (
                sides.started(stock_sides.training, cfg, files, compute_dtype(cfg)),
                our_sides.started_training(cfg),
            )
        ]
        for side in running:
            side.seconds(warm_up)
        times = sides.take_turns(running, args.turns, steps)
        for place, precision in enumerate(configs):
            pair = slice(2 * place, 2 * place + 2)
            (stock, ours), (slow, fast) = running[pair], times[pair]
            large, small = stock.peak_megabytes(), ours.peak_megabytes()
            _print_row(
                f"{case}, batch {batch}, {precision}",
                f"{slow:.3f} / {fast:.3f}",
                f"{slow / fast:.2f}x",
                f"{times[0] / fast:.2f}x" if args.precisions[0] == "fp32" else "",
                f"{large:.0f} / {small:.0f} ({small / large:.2f}x)",
                f"{stock.start_up:.1f} / {ours.start_up:.1f}",
                f"{stock.first_step:.1f} / {ours.first_step:.1f}",
            )


def _inference_job(
    args: argparse.Namespace, run: Path, full_size: bool, precision: str
) -> tuple[CfgNode, list[Path]]:
    checkpoint = read_trained(run)
    cfg = checkpoint.config
    assert cfg is not None, f"{run} was not trained by giou_rcnn"
    cfg.MODEL.WEIGHTS, cfg.MODEL.DEVICE, cfg.GIOU.PRECISION = checkpoint.source, args.device, precision
    if full_size:
        cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST = 800, 1333
    files = [Path(file) for file in load_dataset(cfg.DATASETS.TEST[0], cfg.GIOU.VAL_IMAGES).image_files]
    return cfg, files


def _time_inference(args: argparse.Namespace, run: Path, full_size: bool, precision: str) -> None:
    cfg, files = _inference_job(args, run, full_size, precision)
    with (
        sides.started(stock_sides.inference, cfg, files) as stock,
        sides.started(our_sides.inference, cfg, files) as ours,
    ):
        slow, fast = sides.take_turns((stock, ours), args.turns, _steps_per_turn(cfg))
    name = f"{run.name}, {cfg.INPUT.MIN_SIZE_TEST}/{cfg.INPUT.MAX_SIZE_TEST}, {precision}"
    _print_row(
        name,
        f"{slow:.3f} / {fast:.3f}",
        f"{slow / fast:.2f}x",
        f"{stock.start_up:.1f} / {ours.start_up:.1f}",
        f"{stock.first_step:.2f} / {ours.first_step:.2f}",
    )


def _time_shares(args: argparse.Namespace, precision: str) -> None:
    cfg = _config(args, args.shares_of, args.batches[0], precision)
    for part in our_sides.PARTS:
        _time_share(
            part,
            our_sides.started_training(cfg, without=part),
            our_sides.started_training(cfg),
            args.turns,
            _steps_per_turn(cfg),
        )
    for run in args.runs:
        cfg, files = _inference_job(args, run, False, precision)
        lacking, whole = (sides.started(our_sides.inference, cfg, files, folded) for folded in (False, True))
        _time_share(
            f"folded weights, to predict with {run.name}", lacking, whole, args.turns, _steps_per_turn(cfg)
        )


def _time_share(name: str, without: sides.Starting, with_all: sides.Starting, turns: int, steps: int) -> None:
    with without as lacking, with_all as whole:
        slow, fast = sides.take_turns((lacking, whole), turns, steps)
        memory = lacking.peak_megabytes() / whole.peak_megabytes()
    _print_row(name, f"{slow:.3f} / {fast:.3f}", f"{slow / fast - 1:+.0%}", f"{memory - 1:+.0%}")


def main(argv: Sequence[str]) -> None:
    register()
    args = _parse(argv)
    os.environ["PYTHONWARNINGS"] = "ignore"  # stock's, in the sides' processes
    warnings.simplefilter("ignore")
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if args.device == 'cuda' else cpu}")

    if "equality" in args.parts:
        _check_equality(args)
    if "training" in args.parts:
        columns = (
            "Step, s",
            "Speed-up",
            "Over stock's fp32",
            "Peak memory, MB",
            "Start-up, s",
            "First step, s",
        )
        _print_header("Training, stock / ours", "Case", *columns)
        for case, batch in itertools.product(args.cases, args.batches):
            _time_training(args, case, batch)
    if "inference" in args.parts and not args.runs:
        print("\nInference is not timed: it needs trained models, named with --runs.")
    elif "inference" in args.parts:
        _print_header(
            "Inference, stock in fp32 / ours", "Run", "Image, s", "Speed-up", "Start-up, s", "First image, s"
        )
        for run, full_size, precision in itertools.product(args.runs, (False, True), args.precisions):
            _time_inference(args, run, full_size, precision)
    if "shares" in args.parts:
        for precision in args.precisions:
            title = f"{args.shares_of}, {precision}, without / with one rewrite"
            _print_header(title, "Rewrite", "Step, s", "Time", "Memory")
            _time_shares(args, precision)
