"""Read a generated file the size of COCO train2017, with giou_rcnn and with Detectron2.

Each reader runs in a fresh process. Time and memory leave out imports, and no image is opened.
"""

import argparse
import logging
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

OBJECTS_PER_IMAGE = 860_001 / 118_287
HEIGHT, WIDTH = 480, 640


def generate(path: Path, images: int) -> None:
    """COCO's fields, with polygons of 26 points on average and 1% of crowds as uncompressed RLE."""
    random = np.random.default_rng(0)
    count = round(images * OBJECTS_PER_IMAGE)
    boxes = random.uniform((0, 0, 4, 4), (WIDTH / 2, HEIGHT / 2) * 2, (count, 4)).round(2)
    owners, classes = random.integers(images, size=count).tolist(), random.integers(80, size=count).tolist()
    crowd = {"size": [HEIGHT, WIDTH], "counts": [HEIGHT * WIDTH // 640] * 640}
    annotations = []
    for row, box in enumerate(boxes):
        polygon = (box[:2] + random.random((4 + row % 45, 2)) * box[2:]).round(2).ravel().tolist()
        annotation = {
            "segmentation": [polygon] if row % 100 else crowd,
            "area": float(box[2] * box[3] * 0.6),
            "iscrowd": int(row % 100 == 0),
            "image_id": owners[row],
            "bbox": box.tolist(),
            "category_id": classes[row] + 1,
            "id": row + 1,
        }
        annotations.append(msgspec.Raw(msgspec.json.encode(annotation)))
    records = [
        {
            "license": 1,
            "file_name": f"{index:012}.jpg",
            "coco_url": f"http://images.example.org/train2017/{index:012}.jpg",
            "height": HEIGHT,
            "width": WIDTH,
            "date_captured": "2013-11-14 11:18:45",
            "flickr_url": f"http://photos.example.org/4153/{index:021}_z.jpg",
            "id": index,
        }
        for index in range(images)
    ]
    categories = [{"id": index + 1, "name": f"class {index}"} for index in range(80)]
    path.write_bytes(
        msgspec.json.encode({"images": records, "annotations": annotations, "categories": categories})
    )


def _giou_rcnn() -> Callable[[Path], int]:
    from giou_rcnn.data import read_dataset

    return lambda path: len(read_dataset(path, check_images=False).boxes)


def _detectron2() -> Callable[[Path], int]:
    from detectron2.data.datasets import load_coco_json

    logging.disable()  # iopath logs a traceback from its telemetry
    return lambda path: sum(len(record["annotations"]) for record in load_coco_json(str(path), "", "timed"))


READERS = {"giou_rcnn read_dataset": _giou_rcnn, "Detectron2 load_coco_json": _detectron2}


def measure(reader: str, path: Path) -> tuple[float, float, int]:
    """Seconds, the rise in peak resident memory in MiB, and the objects read."""
    read = READERS[reader]()
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    objects = read(path)
    seconds = time.perf_counter() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024, objects


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmark.py reading", description=__doc__)
    parser.add_argument("--images", type=int, default=118_287, help="images to generate")
    parser.add_argument("--file", type=Path, help="read this COCO json instead")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each reader, for the median")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        path = args.file or Path(folder) / "instances.json"
        if not args.file:
            in_fresh_process(generate, path, args.images)
        print(f"{path.name}: {path.stat().st_size / 2**20:,.0f} MiB")
        results = []
        for reader in READERS:
            runs = [in_fresh_process(measure, reader, path) for _ in range(args.repeats)]
            seconds, memory, objects = map(statistics.median, zip(*runs, strict=True))
            print(f"{reader:<26} {seconds:6.1f} s {memory:7,.0f} MiB {objects:9,.0f} objects", flush=True)
            results.append((seconds, max(memory, 1)))
    time_ratio, memory_ratio = np.divide(results[0], results[1])
    print(f"{'ratio':<26} {time_ratio:6.2f}   {memory_ratio:7.2f}")
