"""Time `predict` on a large image beside SAHI, and on video beside the bare model."""

import argparse
import math
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from giou_rcnn.data import Dataset
from giou_rcnn.data.images import read_dataset_image
from giou_rcnn.engine.devices import tune_own_process
from giou_rcnn.loading.catalog import load_dataset
from giou_rcnn.metrics import evaluate_arrays
from giou_rcnn.plugin.registration import register
from giou_rcnn.predict.output_folder import Wanted
from giou_rcnn.predict.outputs import predict_files
from giou_rcnn.predict.prediction import Prediction
from giou_rcnn.predict.predictor import Predictor
from giou_rcnn.predict.sources import find_sources
from giou_rcnn.predict.video import VideoWriter, read_frames

PARTS = ("tiles", "video", "memory")
_SCORED_FROM = 0.05
_FRAME_SIZE = 1280, 720

Arrays = dict[str, Any]


def _arrays(found: Prediction) -> Arrays:
    return {"boxes": found.boxes, "labels": found.classes, "scores": found.scores}


def _together(parts: Sequence[Arrays], corners: Sequence[tuple[int, int]]) -> Arrays:
    moved = [
        own | {"boxes": own["boxes"] + np.tile(corner, 2)} for own, corner in zip(parts, corners, strict=True)
    ]
    return {key: np.concatenate([own[key] for own in moved]) for key in moved[0]}


def _sahi(predictor: Predictor, canvas: Any) -> Arrays:
    """With its defaults, but for the tiles' size."""
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction

    class Ours(DetectionModel):
        def load_model(self) -> None:
            self.model = predictor

        def perform_inference(self, image: Any) -> None:
            self._original_predictions = predictor(image)

        def _create_object_prediction_list_from_original_predictions(
            self, shift_amount_list: Any = None, full_shape_list: Any = None
        ) -> None:
            found = self._original_predictions
            place = {
                "shift_amount": np.ravel(shift_amount_list).tolist(),
                "full_shape": list(canvas.shape[:2]),
            }
            rows = zip(
                found.boxes.tolist(), found.classes.tolist(), found.labels, found.scores.tolist(), strict=True
            )
            self._object_prediction_list_per_image = [
                [ObjectPrediction(box, index, name, score=score, **place) for box, index, name, score in rows]
            ]

    height, width = predictor.usual_size
    model = Ours(confidence_threshold=predictor.min_score)
    found = get_sliced_prediction(canvas, model, height, width, verbose=0).object_prediction_list
    return {
        "boxes": [each.bbox.to_xyxy() for each in found],
        "labels": [each.category.id for each in found],
        "scores": [each.score.value for each in found],
    }


def _time_tiles(run: Path, dataset: Dataset, side: int) -> None:
    """The images lie side by side, so that tiles and images do not line up."""
    whole, tiled = (Predictor(run, _SCORED_FROM, tile=tile) for tile in (False, True))
    canvas, truths, singly, corners = np.zeros((side, side, 3), np.uint8), [], [], []
    height, width = dataset.image_sizes.max(axis=0).tolist()
    across, down = side // width, side // height
    for index in range(min(across * down, len(dataset.image_ids))):
        image, rows = read_dataset_image(dataset, index), dataset.object_slice(index)
        left, top = index % across * width + side % width // 2, index // across * height + side % height // 2
        canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
        boxes = dataset.boxes[rows]
        truths.append(
            {"boxes": np.c_[boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], "labels": dataset.class_index[rows]}
        )
        singly.append(_arrays(whole(image)))
        corners.append((left, top))
    sides: dict[str, Callable[[], Arrays]] = {
        f"{len(singly)} images singly": lambda: _together(singly, corners),
        "--tile": lambda: _arrays(tiled(canvas)),
        "SAHI": lambda: _sahi(whole, canvas),
    }
    import sahi.predict  # noqa: F401 - off the clock

    print("| Side | AP50 | Seconds |\n|---|---|---|")
    for name, detect in sides.items():
        start, found = time.perf_counter(), detect()
        seconds = time.perf_counter() - start
        scores = evaluate_arrays([_together(truths, corners)], [found], dataset.class_names, limit=10**6)
        print(f"| {name} | {scores['bbox']['AP50']:.1f} | {seconds:.1f} |", flush=True)


def _film(dataset: Dataset, path: Path, frames: int) -> Path:
    """Each image slides past for a second."""
    with path.open("wb") as stream, closing(VideoWriter(stream, _FRAME_SIZE)) as video:
        for second in range(math.ceil(frames / 25)):
            image = Image.fromarray(read_dataset_image(dataset, second % len(dataset.image_ids)))
            pixels = np.asarray(image.resize(_FRAME_SIZE))
            for number in range(25 * second, min(25 * second + 25, frames)):
                video.add(number / 25, Image.fromarray(np.roll(pixels, 4 * (number % 25), axis=1)))
    return path


def _time_video(run: Path, dataset: Dataset, folder: Path, turns: int = 3) -> None:
    predictor, clip = Predictor(run), _film(dataset, folder / "clip.mp4", 50)
    frames, bare, whole = [pixels for _, pixels in read_frames(clip)], 0.0, 0.0
    predictor(frames[0])
    for turn in range(turns):
        start = time.perf_counter()
        for _ in predictor.many(frames):
            pass
        middle = time.perf_counter()
        predict_files(predictor, find_sources([clip]), folder / f"turn{turn}", 4, Wanted())
        bare, whole = bare + middle - start, whole + time.perf_counter() - middle
    count = turns * len(frames)
    print(
        f"A frame takes {bare / count:.3f} s from memory, and {whole / bare - 1:+.0%} from file to drawn file"
    )


def _measure_memory(run: Path, dataset: Dataset, folder: Path) -> None:
    for frames in 100, 1000:
        clip = _film(dataset, folder / f"{frames}.mp4", frames)
        command = [sys.executable, "-m", "giou_rcnn", "predict", run, clip, "--output", folder / str(frames)]
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
            peak = 0
            while process.poll() is None:  # getrusage would count this process's peak too
                status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
                peak = int(status[0]) if status else peak
                time.sleep(0.2)
        if process.returncode:
            raise SystemExit("predict has failed")
        print(f"{frames} frames: at most {peak / 1024:.0f} MB", flush=True)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmark.py prediction", description=__doc__)
    parser.add_argument("run", type=Path, help="a trained run, whose validation images are used")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--side", type=int, default=4000, help="of the canvas")
    args = parser.parse_args(argv)
    register()
    cfg = Predictor(args.run).cfg
    tune_own_process(cfg)
    dataset = load_dataset(cfg.DATASETS.TEST[0], cfg.GIOU.VAL_IMAGES).with_classes(cfg.GIOU.CLASS_NAMES)
    with TemporaryDirectory() as folder:
        if "tiles" in args.parts:
            _time_tiles(args.run, dataset, args.side)
        if "video" in args.parts:
            _time_video(args.run, dataset, Path(folder))
        if "memory" in args.parts:
            _measure_memory(args.run, dataset, Path(folder))
