"""Read generated YOLO labels with giou_rcnn, supervision and Ultralytics' scan, at two sizes.

Each reader runs in a fresh process, and its time leaves out imports. A peer that is not installed is skipped.
"""

import argparse
import importlib.util
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.reading import OBJECTS_PER_IMAGE, in_fresh_process

NAMES = [f"class {index}" for index in range(80)]


def generate(folder: Path, count: int) -> None:
    """No reader decodes a whole JPEG, so the images are small."""
    random, picture = np.random.default_rng(0), io.BytesIO()
    Image.fromarray(random.integers(256, size=(48, 64, 3), dtype=np.uint8)).save(picture, "JPEG")
    for name in "images", "labels":
        (folder / name).mkdir()
    (folder / "data.yaml").write_text(f"train: images\nval: images\nnames: {NAMES}\n")
    for index in range(count):
        boxes = random.uniform((0.3, 0.3, 0.1, 0.1), 0.6, (random.poisson(OBJECTS_PER_IMAGE), 4))
        lines = (f"{random.integers(80)} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for x, y, w, h in boxes.tolist())
        (folder / f"labels/{index:012}.txt").write_text("".join(lines))
        (folder / f"images/{index:012}.jpg").write_bytes(picture.getvalue())


def _giou_rcnn() -> Callable[[Path], int]:
    from giou_rcnn.data import read_dataset

    return lambda folder: len(read_dataset(folder / "data.yaml").boxes)


def _supervision() -> Callable[[Path], int]:
    from supervision import DetectionDataset

    def read(folder: Path) -> int:
        dataset = DetectionDataset.from_yolo(f"{folder}/images", f"{folder}/labels", f"{folder}/data.yaml")
        return sum(map(len, dataset.annotations.values()))

    return read


def _ultralytics() -> Callable[[Path], int]:
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_VERBOSE": "false"}
    from ultralytics.data.dataset import YOLODataset

    def read(folder: Path) -> int:
        (folder / "labels.cache").unlink(missing_ok=True)
        data = {"names": dict(enumerate(NAMES)), "channels": 3}
        return sum(
            len(each["cls"]) for each in YOLODataset(str(folder / "images"), data=data, augment=False).labels
        )

    return read


READERS = {"giou_rcnn": _giou_rcnn, "supervision": _supervision, "ultralytics": _ultralytics}


def measure(reader: str, folder: Path) -> tuple[float, int]:
    read, start = READERS[reader](), time.perf_counter()
    objects = read(folder)
    return time.perf_counter() - start, objects


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmark.py yolo_labels", description=__doc__)
    parser.add_argument(
        "--files", type=int, nargs="+", default=[10_000, 100_000], help="label files to generate"
    )
    parser.add_argument("--repeats", type=int, default=3, help="turns of each reader, for the median")
    args = parser.parse_args(argv)
    readers = list(filter(importlib.util.find_spec, READERS))
    for count in args.files:
        with tempfile.TemporaryDirectory() as folder:
            generate(Path(folder), count)
            turns = [
                [in_fresh_process(measure, each, Path(folder)) for each in readers]
                for _ in range(args.repeats)
            ]
        times = [statistics.median(seconds for seconds, _ in own) for own in zip(*turns, strict=True)]
        for reader, seconds, (_, objects) in zip(readers, times, turns[0], strict=True):
            print(
                f"{count:9,} files  {reader:<12} {seconds:6.2f} s  {seconds / times[0]:5.2f}x "
                f"{objects:9,} objects",
                flush=True,
            )
