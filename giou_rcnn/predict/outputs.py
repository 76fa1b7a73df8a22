"""Run a predictor over files, and fill an output folder with its detections and drawings."""

import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from PIL import Image
from tqdm import tqdm

from giou_rcnn.data.pixel_range import joined
from giou_rcnn.errors import UserError
from giou_rcnn.families import family_of
from giou_rcnn.files import as_text, atomic_write
from giou_rcnn.outputs import Record
from giou_rcnn.predict.detection_files import CocoWriter, CsvWriter, Entry, annotations_of
from giou_rcnn.predict.frames import Frame, as_file, predict_frames, probe
from giou_rcnn.predict.output_folder import Wanted, claimed
from giou_rcnn.predict.prediction import Prediction, as_jpeg
from giou_rcnn.predict.predictor import Predictor, check_batch_size
from giou_rcnn.predict.sources import DETECTIONS, DRAWINGS, FRAMES, TABLE, Sources
from giou_rcnn.predict.video import VideoWriter
from giou_rcnn.threads import map_ahead


@dataclass
class Outcome:
    """Its lists are those of the same names in detections.json."""

    images: int = 0
    detections: int = 0
    unreadable: list[Entry] = field(default_factory=list)
    skipped: list[Entry] = field(default_factory=list)
    too_large: Entry | None = None  # the first image that may need tiles


class _Described(NamedTuple):
    frame: Frame
    image: Entry
    annotations: list[Entry]
    video_picture: Image.Image | None = None


def predict_files(
    predictor: Predictor, sources: Sources, output: Path, batch_size: int, wanted: Wanted, frame_step: int = 1
) -> Outcome:
    check_batch_size(batch_size)
    if frame_step < 1:
        raise UserError(f"--frame-step must be 1 or more, not {frame_step}")
    inputs, record = list(map_ahead(probe, sources.files, 8)), Record(output, "predict")
    predictor.suit_range_to(joined(each.header.value_span for each in inputs))
    predictions = predict_frames(predictor, inputs, batch_size, frame_step)
    described = map_ahead(lambda item: _describe(*item, record, wanted), predictions, batch_size)
    outcome = Outcome(
        skipped=[{"file_name": as_text(path), "reason": "not an image"} for path in sources.others]
    )
    with claimed(record, inputs, wanted), ExitStack() as files:
        coco = CocoWriter(
            files.enter_context(atomic_write(output / DETECTIONS)),
            files.enter_context(TemporaryFile(dir=output)),
        )
        writers: list[CocoWriter | CsvWriter] = [coco]
        if wanted.table:
            is_rotated = family_of(predictor.cfg).is_rotated
            writers.append(CsvWriter(files.enter_context(atomic_write(output / TABLE)), is_rotated))
        total = sum(-(-each.header.pages // frame_step) for each in inputs)
        filmed = files.enter_context(closing(_with_videos_written(described, record)))
        for _, image, annotations, _ in tqdm(filmed, total=total, unit="image", disable=None):
            if "error" in image:
                tqdm.write(f"warning: {image['error']}", file=sys.stderr)
                outcome.unreadable.append(image)
                continue
            if not outcome.too_large and predictor.shrinks_too_much(image["height"], image["width"]):
                outcome.too_large = image
            for writer in writers:
                writer.add(image, annotations)
        coco.finish(_other_sections(predictor, outcome))
    outcome.images, outcome.detections = coco.images, coco.detections
    return outcome


def _describe(frame: Frame, prediction: Prediction | UserError, record: Record, wanted: Wanted) -> _Described:
    (file, header), number = frame.input, frame.number
    image: Entry = {"file_name": as_text(file.path)}
    if number is not None:
        image |= {"source": image["file_name"], "frame": number}
        if number or frame.seconds is not None:  # labels know a multi-page file by its first page
            image["file_name"] += f"#{number}"
    if isinstance(prediction, UserError):
        return _Described(frame, image | {"error": as_text(prediction)}, [])
    image["height"], image["width"] = prediction.image.shape[:2]
    if frame.seconds is not None:
        image["time"] = frame.seconds
    if header.orientation != 1:
        image["orientation"] = header.orientation
    if wanted.frames and number is not None:
        ending, content = as_file(frame, prediction.image)
        name = f"{FRAMES / file.drawing.relative_to(DRAWINGS).with_suffix('')}{ending}"
        record.refuse_foreign([name] * (record.folder / name).exists())
        record.write(name, content)
        image["file_name"] = as_text((record.folder / name).absolute())
    picture = prediction.draw() if wanted.drawings else None
    if picture and frame.seconds is None:
        record.write(str(drawing := frame.input.drawing(number or 0)), as_jpeg(picture))
        image["drawing"], picture = as_text(drawing), None
    elif picture:
        image["drawing"] = as_text(file.drawing)
    return _Described(frame, image, annotations_of(prediction), picture)


def _with_videos_written(described: Iterator[_Described], record: Record) -> Generator[_Described]:
    for file, group in groupby(described, lambda each: each.frame.input.file):
        with ExitStack() as stack:
            video = None
            for each in group:
                if each.video_picture and each.frame.seconds is not None:
                    if video is None:
                        record.add([str(file.drawing)])
                        stream = stack.enter_context(atomic_write(record.folder / file.drawing))
                        video = stack.enter_context(closing(VideoWriter(stream, each.video_picture.size)))
                    video.add(each.frame.seconds, each.video_picture)
                yield each
        if video:
            record.finish(str(file.drawing))


def _other_sections(predictor: Predictor, outcome: Outcome) -> Entry:
    tiling = {"tiles": predictor.tiling} if predictor.tiling else {}
    return {
        "categories": [{"id": number, "name": name} for number, name in enumerate(predictor.class_names, 1)],
        "unreadable": outcome.unreadable,
        "skipped": outcome.skipped,
        "info": {
            "checkpoint": as_text(predictor.checkpoint),
            "steps": predictor.steps,
            "min_score": predictor.min_score,
            **tiling,
        },
    }
