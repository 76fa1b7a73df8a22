"""What a format's reader hands to the checks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.masks import Text


@dataclass(frozen=True)
class Draft:
    """Labels as the file states them.

    Objects are in the file's order. An absent box or area is NaN, an absent image size is 0, an
    unlisted image has index -1, and `image_files` are names that have not been looked for.
    """

    dataset: Dataset
    name_object: Callable[[int], str]  # how the user finds that object in the file
    image_folders: Sequence[Path]  # where this format keeps its images, likeliest first
    segmentations: Sequence[Text] | None = None  # per object, as JSON
    other_image_names: Sequence[str] | None = None  # per image, tried if its first name finds nothing
