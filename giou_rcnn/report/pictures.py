"""Images for a page to hold within itself."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from giou_rcnn.data import Dataset
from giou_rcnn.data.images import read_dataset_image


@dataclass(frozen=True)
class Picture:
    name: str
    jpeg_base64: str
    region: tuple[int, int, int, int]  # x, y, width and height, in the image's own pixels


def picture_of(dataset: Dataset, index: int, side: int, around: list[float] | None = None) -> Picture:
    """At most `side` pixels long. With a rotated box, only the square that surrounds it."""
    image = Image.fromarray(read_dataset_image(dataset, index))
    x, y, (width, height) = 0, 0, image.size
    if around:
        reach = max(2 * max(around[2:4]), min(width, height) / 8, 48)
        width, height = round(min(reach, width)), round(min(reach, height))
        x = round(min(max(around[0] - width / 2, 0), image.width - width))
        y = round(min(max(around[1] - height / 2, 0), image.height - height))
        image = image.crop((x, y, x + width, y + height))
    image.thumbnail((side, side))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=80)
    name = Path(dataset.image_files[index]).name
    return Picture(name, base64.b64encode(jpeg.getvalue()).decode(), (x, y, width, height))
