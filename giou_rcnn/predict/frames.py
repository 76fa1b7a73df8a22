"""Images, the pages of multi-page files and the frames of videos, as one stream of predictions."""

import io
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from giou_rcnn.data.images import Header, ImageSource, probe_image, read_pages
from giou_rcnn.data.pixel_range import joined, span_of
from giou_rcnn.errors import UserError
from giou_rcnn.predict.prediction import Prediction, as_jpeg
from giou_rcnn.predict.predictor import Predictor
from giou_rcnn.predict.sources import SourceFile
from giou_rcnn.predict.video import count_frames, is_video, read_frames


class Input(NamedTuple):
    file: SourceFile
    header: Header  # a video's `pages` are its frames

    @property
    def drawings(self) -> list[Path]:
        return list(map(self.drawing, range(1 if is_video(self.file.path) else self.header.pages)))

    def drawing(self, page: int) -> Path:
        return self.file.drawing.with_suffix(f".frame-{page}.jpg") if page else self.file.drawing


class Frame(NamedTuple):
    input: Input
    number: int | None = None  # from 0; None for an ordinary image
    seconds: float | None = None  # in a video
    page: NDArray[Any] | None = None  # a page's own values, which may be deeper than 8 bits


def probe(file: SourceFile) -> Input:
    header = Header((0, 0), 1)
    with suppress(UserError):  # it is named when its turn comes
        if is_video(file.path):
            return Input(file, header._replace(pages=count_frames(file.path)))
        header = probe_image(str(file.path), whole=False)
        if header.value_span and header.pages > 1:
            header = header._replace(value_span=joined(map(span_of, read_pages(file.path))))
    return Input(file, header)


def _frames(source: Input, step: int) -> Iterator[tuple[Frame, ImageSource]]:
    path = source.file.path
    if is_video(path):
        for number, (seconds, pixels) in islice(enumerate(read_frames(path)), 0, None, step):
            yield Frame(source, number, round(seconds, 6)), pixels
    elif source.header.pages > 1:
        for number, values in islice(enumerate(read_pages(path)), 0, None, step):
            yield Frame(source, number, page=values), values
    else:
        yield Frame(source), path


def predict_frames(
    predictor: Predictor, inputs: Sequence[Input], batch_size: int, step: int
) -> Iterator[tuple[Frame, Prediction | UserError]]:
    """In order. A file that fails part way keeps the frames before its error."""
    waiting: deque[tuple[Frame, UserError | None]] = deque()

    def images() -> Iterator[ImageSource]:
        for source in inputs:
            try:
                for frame, image in _frames(source, step):
                    waiting.append((frame, None))
                    yield image
            except UserError as error:
                waiting.append((Frame(source), UserError(str(error))))

    for prediction in predictor.many(images(), batch_size):
        while (first := waiting.popleft())[1]:
            yield first[0], first[1]
        yield first[0], prediction
    yield from ((frame, error) for frame, error in waiting if error)


def as_file(frame: Frame, pixels: NDArray[np.uint8]) -> tuple[str, bytes]:
    """The ending of a frame's name, and its content. A page loses nothing."""
    ending = f".frame-{frame.number:06d}"
    if frame.page is None:
        return f"{ending}.jpg", as_jpeg(Image.fromarray(pixels))
    if frame.page.dtype == np.uint8 or frame.page.ndim == 2:
        suffix = "png" if frame.page.dtype == np.uint8 else "tiff"
        Image.fromarray(frame.page).save(content := io.BytesIO(), suffix)
        return f"{ending}.{suffix}", content.getvalue()
    import cv2  # Pillow has no 16-bit colour

    return f"{ending}.png", cv2.imencode(".png", frame.page[..., ::-1])[1].tobytes()
