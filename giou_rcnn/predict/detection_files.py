"""detections.json and detections.csv, written as the detections come, so that memory does not grow."""

import codecs
import csv
import shutil
from collections.abc import Mapping
from typing import IO, Any, BinaryIO

import msgspec

from giou_rcnn.data.masks import mask_area
from giou_rcnn.metrics.arrays import corners_to_boxes
from giou_rcnn.predict.prediction import Prediction

Entry = dict[str, Any]

_COLUMNS = "file_name", "frame", "time", "image_width", "image_height", "class", "score"
_BOX_COLUMNS = "xmin", "ymin", "xmax", "ymax", "area"
_ROTATED_COLUMNS = "centre_x", "centre_y", "rotated_width", "rotated_height", "degrees"


def annotations_of(prediction: Prediction) -> list[Entry]:
    annotations, patches = [], prediction.patches()
    for row, box in enumerate(corners_to_boxes(prediction.boxes).tolist()):
        annotation = {
            "category_id": int(prediction.classes[row]) + 1,
            "category_name": prediction.labels[row],
            "score": float(prediction.scores[row]),
            "bbox": box,
            "area": box[2] * box[3],
            "iscrowd": 0,
        }
        if prediction.rotated_boxes is not None:
            rotated = prediction.rotated_boxes[row].tolist()
            annotation.update(area=rotated[2] * rotated[3], rbox=rotated)
        if prediction.mask_makers is not None:
            mask = next(patches).encoded(*prediction.image.shape[:2])
            annotation.update(area=mask_area(mask), segmentation=mask)
        annotations.append(annotation)
    return annotations


class CocoWriter:
    def __init__(self, stream: BinaryIO, scratch: IO[bytes]) -> None:
        """The images' entries wait in `scratch`."""
        self._stream, self._scratch = stream, scratch
        self.images = self.detections = 0
        stream.write(b'{"annotations": [')

    def add(self, image: Entry, annotations: list[Entry]) -> None:
        self._scratch.write(b"," * bool(self.images) + msgspec.json.encode({"id": self.images + 1} | image))
        self.images += 1
        for annotation in annotations:
            self._stream.write(b",\n" if self.detections else b"\n")
            self.detections += 1
            self._stream.write(
                msgspec.json.encode({"id": self.detections, "image_id": self.images} | annotation)
            )

    def finish(self, sections: Mapping[str, Any]) -> None:
        self._stream.write(b'\n],\n"images": [')
        self._scratch.seek(0)
        shutil.copyfileobj(self._scratch, self._stream)
        self._stream.write(b"]")
        for key, value in sections.items():
            self._stream.write(b',\n"%s": %s' % (key.encode(), msgspec.json.encode(value)))
        self._stream.write(b"}\n")


class CsvWriter:
    def __init__(self, stream: BinaryIO, is_rotated: bool) -> None:
        self._rows = csv.writer(
            codecs.getwriter("utf-8-sig")(stream)
        )  # without the mark, Excel garbles names
        self._rows.writerow(_COLUMNS + _BOX_COLUMNS + _ROTATED_COLUMNS * is_rotated)

    def add(self, image: Entry, annotations: list[Entry]) -> None:
        place = [
            _as_plain_text(image.get("source") or image["file_name"]),
            *map(image.get, ("frame", "time", "width", "height")),
        ]
        for each in annotations:
            x, y, width, height = each["bbox"]
            shape = [
                round(value, 2)
                for value in (x, y, x + width, y + height, each["area"], *each.get("rbox", ()))
            ]
            self._rows.writerow(
                [*place, _as_plain_text(each["category_name"]), round(each["score"], 4), *shape]
            )


def _as_plain_text(text: str) -> str:
    """A spreadsheet would run a cell that looks like a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + text
