"""Images, the pages of multi-page files and the frames of videos, as one stream of predictions."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from giou_rcnn.data.images import Header, ImageSource, probe_image, read_pages
from giou_rcnn.data.pixel_range import joined, span_of
from giou_rcnn.errors import UserError
from giou_rcnn.predict.prediction import Prediction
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


def probe(file: SourceFile) -> Input:
    header = Header((0, 0), 1)
    with suppress(UserError):  # it is named when its turn comes
        if is_video(file.path):
            return Input(file, header._replace(pages=count_frames(file.path)))
        header = probe_image(str(file.path), whole=False)
        if header.value_span and header.pages > 1:
            header = header._replace(value_span=joined(map(span_of, read_pages(file.path))))
    return Input(file, header)


def _frames(source: Input) -> Iterator[tuple[Frame, ImageSource]]:
    path = source.file.path
    if is_video(path):
        for number, (seconds, pixels) in enumerate(read_frames(path)):
            yield Frame(source, number, round(seconds, 6)), pixels
    elif source.header.pages > 1:
        for number, values in enumerate(read_pages(path)):
            yield Frame(source, number), values
    else:
        yield Frame(source), path


def predict_frames(
    predictor: Predictor, inputs: Sequence[Input], batch_size: int
) -> Iterator[tuple[Frame, Prediction | UserError]]:
    """In order. A file that fails part way keeps the frames before its error."""
    waiting: deque[tuple[Frame, UserError | None]] = deque()

    def images() -> Iterator[ImageSource]:
        for source in inputs:
            try:
                for frame, image in _frames(source):
                    waiting.append((frame, None))
                    yield image
            except UserError as error:
                waiting.append((Frame(source), UserError(str(error))))

    for prediction in predictor.many(images(), batch_size):
        while (first := waiting.popleft())[1]:
            yield first[0], first[1]
        yield first[0], prediction
    yield from ((frame, error) for frame, error in waiting if error)
