"""What a format's reader hands to the checks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.images import Header
from giou_rcnn.data.masks import Text
from giou_rcnn.errors import UserError


@dataclass(frozen=True)
class RawLabels:
    """Labels as the file states them.

    Objects are in the file's order. An absent box or area is NaN, an absent image size is 0, an
    unlisted image has index -1, and `image_files` are names that have not been looked for.
    """

    dataset: Dataset
    name_object: Callable[[int], str]  # how the user finds that object in the file
    image_folders: Sequence[Path]  # where this format keeps its images, likeliest first
    segmentations: Sequence[Text] | None = None  # per object, as JSON
    other_image_names: Sequence[str] | None = None  # per image, tried if its first name finds nothing
    rotations: NDArray[np.float64] | None = None  # per object, degrees clockwise about its box's centre
    headers: Sequence[Header] | None = None  # per image, if the reader has had to find and open them
    covers_folder: bool = False  # every image beside the listed ones would be expected to have labels
    inclusive_corners: bool = False  # the file counts both end pixels, so the reader added 1 to each size
    states_sizes: bool = False  # the file gives width and height, where people often write the far corner


class WrongFormat(UserError):
    """The file is not in the reader's format. `read_dataset` adds the list of those that are read."""
