"""Images that one data set shares with others, which would flatter its scores."""

from collections.abc import Sequence
from typing import NamedTuple

from giou_rcnn.data.dataset import Dataset


class SharedImage(NamedTuple):
    file: str
    image: int
    other: Dataset
    other_image: int


def shared_images(dataset: Dataset, others: Sequence[Dataset]) -> list[SharedImage]:
    elsewhere = {file: (other, image) for other in others for image, file in enumerate(other.image_files)}
    files = enumerate(dataset.image_files)
    return [SharedImage(file, image, *elsewhere[file]) for image, file in files if file in elsewhere]
