"""One image's detections."""

import io
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from giou_rcnn.data.masks import Patch
from giou_rcnn.data.rotation import corners_of
from giou_rcnn.drawing import draw_boxes

MaskMaker = Callable[[], Patch]

_NOTEBOOK_SIDE = 1200


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """Best first, in the image's pixels. `prediction[prediction.scores > 0.9]` keeps some of them."""

    image: NDArray[np.uint8]  # (height, width, 3), RGB
    boxes: NDArray[np.float32]  # (N, 4): x1, y1, x2, y2
    scores: NDArray[np.float32]
    classes: NDArray[np.int64]
    labels: list[str]
    mask_makers: list[MaskMaker] | None = None
    rotated_boxes: NDArray[np.float32] | None = None  # (N, 5): centre, width, height, degrees anticlockwise

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Any) -> "Prediction":
        """By flags, positions, a slice or one position."""
        if isinstance(chosen, bool):  # as `labels == "cat"` gives, since that is a list
            raise TypeError('Give a flag for each detection, such as np.array(prediction.labels) == "cat"')
        rows = np.atleast_1d(np.arange(len(self))[chosen])
        return Prediction(
            self.image,
            self.boxes[rows],
            self.scores[rows],
            self.classes[rows],
            [self.labels[row] for row in rows],
            None if self.mask_makers is None else [self.mask_makers[row] for row in rows],
            None if self.rotated_boxes is None else self.rotated_boxes[rows],
        )

    def __repr__(self) -> str:
        counts = [f"{count} {label}" for label, count in Counter(self.labels).most_common()]
        found = ", ".join(counts[:5] + ["..."] * (len(counts) > 5)) or "nothing"
        return f"<Prediction: {found} in {self.image.shape[1]}x{self.image.shape[0]}>"

    def _repr_jpeg_(self) -> bytes:
        (picture := self.draw()).thumbnail((_NOTEBOOK_SIDE, _NOTEBOOK_SIDE))
        return as_jpeg(picture)

    def patches(self) -> Iterator[Patch]:
        """Each mask, cut to about its box. One at a time, they take far less memory than `masks`."""
        return (make() for make in self.mask_makers or ())

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """(N, height, width)."""
        if self.mask_makers is None:
            return None
        masks = np.zeros((len(self), *self.image.shape[:2]), bool)
        for mask, (left, top, pixels) in zip(masks, self.patches(), strict=True):
            mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return masks

    def draw(self) -> Image.Image:
        captions = [f"{label} {score:.0%}" for label, score in zip(self.labels, self.scores, strict=True)]
        masks = None if self.mask_makers is None else self.patches()
        names = dict(zip(self.classes.tolist(), self.labels, strict=True))
        boxes = self.boxes if self.rotated_boxes is None else self.rotated_boxes
        return draw_boxes(self.image, boxes, captions, self.classes, masks, names)

    def to_supervision(self) -> Any:
        """As `supervision.Detections`, which needs that package."""
        import supervision

        data: dict[str, Any] = {"class_name": np.array(self.labels, str)}
        if self.rotated_boxes is not None:
            data["xyxyxyxy"] = corners_of(self.rotated_boxes.astype(np.float64))
        return supervision.Detections(self.boxes, self.masks, self.scores, self.classes, data=data)


def as_jpeg(picture: Image.Image) -> bytes:
    # Without subsampling, thin lines keep their colour.
    picture.save(content := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return content.getvalue()
