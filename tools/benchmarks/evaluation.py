"""Time scoring beside pycocotools, faster-coco-eval and hotcoco, and check that all give the same AP."""

import argparse
import contextlib
import importlib
import io
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.evaluation_inputs import HEIGHT, WIDTH, generate

OURS = "giou-rcnn"
PEERS = {  # the modules of each peer's COCO class and evaluator class, and the latter's name
    "hotcoco": ("hotcoco", "hotcoco", "COCOeval"),
    "faster-coco-eval": ("faster_coco_eval", "faster_coco_eval", "COCOeval_faster"),
    "pycocotools": ("pycocotools.coco", "pycocotools.cocoeval", "COCOeval"),
}
CASES = ("real", "boxes", "masks", "process", "report", "bootstrap", "scale")
VAL2017_IMAGES = 5000
PEER_PROCESS = """
import sys
from faster_coco_eval import COCO, COCOeval_faster
truth = COCO(sys.argv[1])
evaluation = COCOeval_faster(truth, truth.loadRes(sys.argv[2]), "bbox")
evaluation.evaluate(); evaluation.accumulate(); evaluation.summarize()
"""


class Timing(NamedTuple):
    from_arrays: float
    from_files: float
    peak_mb: float
    ap: float


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmark.py evaluation", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--repeats", type=int, default=5, help="of the quick contenders; the best counts")
    parser.add_argument("--resamples", type=int, default=1000)
    parser.add_argument("--peer-resamples", type=int, default=100, help="hotcoco needs minutes for 1000")
    parser.add_argument("--data", type=Path, default=os.environ.get("GIOU_RCNN_TEST_DATA"), help="real data")
    parser.add_argument("--inputs", type=Path, help="keep the generated inputs here, and use them again")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        args.inputs = args.inputs or Path(scratch)
        for case in args.cases:
            _run_case(case, args)


def _run_case(case: str, args: argparse.Namespace) -> None:
    def generated(images: int, models: int = 1, masks: bool = False) -> list[Path]:
        folder = args.inputs / f"{images}_{'masks' if masks else 'boxes'}"
        files = [folder / "gt.json", *(folder / f"model{model}.json" for model in range(models))]
        if not files[-1].exists():
            _isolated(generate, folder, images, models, masks)
        return files

    def contest(title: str, files: list[Path], table: str, peers: list[str]) -> Timing:
        print(f"\n{title}\n{'':18}{'loaded, s':>10}{'files, s':>10}{'peak MB':>9}{'AP':>9}   time over ours")
        warm_up = generated(10, masks=table == "segm")
        ours = _isolated(_time, OURS, files, warm_up, table, args.repeats)
        for name in [OURS, *peers]:
            repeats = args.repeats if name == "hotcoco" else 1
            found = ours if name == OURS else _isolated(_time, name, files, warm_up, table, repeats)
            if abs(found.ap - ours.ap) > 1e-7:
                raise SystemExit(f"{name} gives AP {found.ap}, but {OURS} gives {ours.ap}")
            print(
                f"{name:18}{found.from_arrays:10.3f}{found.from_files:10.3f}{found.peak_mb:9.0f}{found.ap:9.3f}"
                f"   {found.from_arrays / ours.from_arrays:.2f}x loaded,"
                f" {found.from_files / ours.from_files:.2f}x files",
                flush=True,
            )
        return ours

    if case == "real" and args.data is None:
        print("\nvoc07_yolov2: skipped, as neither --data nor GIOU_RCNN_TEST_DATA names the real data")
    elif case == "real":
        folder = args.data / "coco_eval/voc07_yolov2"
        contest("voc07_yolov2", [folder / "gt.json", folder / "results_bbox.json"], "bbox", args.peers)
    elif case == "boxes":
        contest("Boxes, val2017's size", generated(VAL2017_IMAGES), "bbox", args.peers)
    elif case == "masks":
        contest("Masks, 1,000 images", generated(1000, masks=True), "segm", args.peers)
    elif case == "process":
        _report_processes(generated(VAL2017_IMAGES), args)
    elif case == "report":
        _time_report(generated(VAL2017_IMAGES))
    elif case == "bootstrap":
        files = generated(VAL2017_IMAGES, models=2)
        print("\nTwo models compared, from files, val2017's size")
        for name, resamples in {OURS: args.resamples, "hotcoco": args.peer_resamples}.items():
            if name in [OURS, *args.peers]:
                print(
                    f"{name}, {resamples} resamples: {_isolated(_time_compare, name, files, resamples):.1f} s"
                )
    else:
        peers = [name for name in args.peers if name == "hotcoco"]
        small = contest("Boxes, val2017's size", generated(VAL2017_IMAGES), "bbox", [])
        large = contest("Boxes, ten times that", generated(10 * VAL2017_IMAGES), "bbox", peers)
        growth = [after / before for before, after in zip(small, large, strict=True)]
        print("Growth: {:.1f}x loaded, {:.1f}x files, {:.1f}x memory".format(*growth))


def _isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, so that no contender inherits another's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _load(name: str, truth_file: Path, detection_files: list[Path]) -> tuple[Any, list[Any]]:
    if name == OURS:
        from giou_rcnn.data import read_dataset
        from giou_rcnn.data.detections import read_detections

        dataset = read_dataset(truth_file, check_images=False)
        return dataset, [read_detections(file, dataset) for file in detection_files]
    truth = importlib.import_module(PEERS[name][0]).COCO(str(truth_file))
    return truth, [truth.loadRes(str(file)) for file in detection_files]


def _peer_evaluation(name: str, truth: Any, detections: Any, table: str) -> Any:
    _, module, evaluator = PEERS[name]
    evaluation = getattr(importlib.import_module(module), evaluator)(truth, detections, table)
    evaluation.evaluate()
    return evaluation


def _time(name: str, files: list[Path], warm_up: list[Path], table: str, repeats: int) -> Timing:
    """Ours makes every table, a peer its one. A tiny first run leaves imports and cached code out."""

    def once(truth_file: Path, detection_file: Path) -> Timing:
        start = time.perf_counter()
        truth, (detections,) = _load(name, truth_file, [detection_file])
        loaded = time.perf_counter()
        if name == OURS:
            from giou_rcnn.metrics import evaluate

            ap = evaluate(truth, detections)[table]["AP"]
            end = time.perf_counter()
        else:
            evaluation = _peer_evaluation(name, truth, detections, table)
            evaluation.accumulate()
            end = time.perf_counter()
            evaluation.summarize()
            ap = 100 * evaluation.stats[0]
        return Timing(
            end - loaded, end - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, ap
        )

    with contextlib.redirect_stdout(io.StringIO()):
        once(*warm_up)
        return Timing(*map(min, zip(*(once(*files) for _ in range(repeats)), strict=True)))


def _time_compare(name: str, files: list[Path], resamples: int) -> float:
    library = importlib.import_module("giou_rcnn.metrics" if name == OURS else name)
    start = time.perf_counter()
    truth, models = _load(name, files[0], files[1:])
    if name == OURS:
        library.compare({str(i): library.match(truth, found) for i, found in enumerate(models)}, resamples)
    else:
        library.compare(
            *(_peer_evaluation(name, truth, found, "bbox") for found in models), n_bootstrap=resamples
        )
    return time.perf_counter() - start


def _report_processes(files: list[Path], args: argparse.Namespace) -> None:
    def seconds(arguments: list[str], **environment: str) -> float:
        command = [sys.executable, *arguments, *map(str, files)]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)
        return time.perf_counter() - start

    print("\nWhole process, val2017's size")
    with tempfile.TemporaryDirectory() as cache:
        command = ["-m", "giou_rcnn", "evaluate"]
        first, *later = (seconds(command, NUMBA_CACHE_DIR=cache) for _ in range(1 + args.repeats))
    print(f"{OURS} evaluate: {min(later):.2f} s; {first:.2f} s the first time, which compiles")
    if "faster-coco-eval" in args.peers:
        peer = min(seconds(["-c", PEER_PROCESS]) for _ in range(2))
        print(f"faster-coco-eval: {peer:.2f} s, {peer / min(later):.2f}x ours")


def _time_report(files: list[Path]) -> None:
    """Every image is noise, which makes the largest pictures."""
    from PIL import Image

    with tempfile.TemporaryDirectory() as scratch:
        noise, report = Path(scratch, "noise"), Path(scratch, "report.html")
        Image.effect_noise((WIDTH, HEIGHT), 60).convert("RGB").save(noise, "JPEG")
        for number in range(VAL2017_IMAGES):
            Path(scratch, f"{number}.jpg").hardlink_to(noise)
        arguments = [
            "-m",
            "giou_rcnn",
            "evaluate",
            *map(str, [*files, "--images", scratch, "--report", report]),
        ]
        for turn in "First", "Second":
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
            seconds, size = time.perf_counter() - start, report.stat().st_size / 1e6
            print(f"{turn} report, whole process, val2017's size: {seconds:.1f} s, {size:.1f} MB")
