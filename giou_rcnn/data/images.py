"""Image files to 8-bit RGB pixels, and a cheap look at a file before it is needed."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from giou_rcnn.data import limits
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.errors import UserError

ImageSource = str | os.PathLike[str] | Image.Image | NDArray[Any]

# limits.MAX_PIXELS takes this warning's place; a scoped filter would not be safe in threads.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

_END_MARKS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_DEEP_MODES = ("I;16", "I;16L", "I;16B", "I;16N", "I", "F")


class Header(NamedTuple):
    stored_size: tuple[int, int]  # height, width
    orientation: int  # EXIF's: 1 is upright, and 5 to 8 swap the sides
    dim: bool = False  # a 16-bit image that uses under a sixteenth of its range

    @property
    def upright_size(self) -> tuple[int, int]:
        height, width = self.stored_size
        return (width, height) if self.orientation >= 5 else (height, width)


def read_image(source: ImageSource) -> NDArray[np.uint8]:
    """(height, width, 3) RGB pixels, turned upright as EXIF says. An array is taken to be RGB or grey."""
    if isinstance(source, np.ndarray):
        with _blaming("image array"):
            return _array_to_rgb(source)
    if isinstance(source, Image.Image):
        with _blaming(getattr(source, "filename", "") or "image"):
            return _to_rgb(ImageOps.exif_transpose(source))
    with _opened(source) as image:
        return _to_rgb(_upright(image))


def read_dataset_image(dataset: Dataset, index: int) -> NDArray[np.uint8]:
    """The image in its labels' frame: upright, unless only the stored pixels have the stated size."""
    path, size = dataset.image_files[index], tuple(dataset.image_sizes[index].tolist())
    with _opened(path) as image:
        header = _header(image)
        if size == header.upright_size or 0 in size:
            return _to_rgb(_upright(image))
        if size == header.stored_size:
            return _to_rgb(image)
    height, width = header.upright_size
    raise UserError(f"{path}: is {width}x{height}, but {dataset.source} says {size[1]}x{size[0]}.")


def probe_image(path: str) -> Header:
    """Read the header and make sure the file is whole, decoding it only if its end does not show that."""
    with _opened(path) as image:
        header = _header(image)
        if image.mode in _DEEP_MODES:
            return header._replace(dim=bool(_to_rgb(image).max() < 16))
        end_mark = _END_MARKS.get(image.format or "")
        with Path(path).open("rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - 8))
            if not (end_mark and stream.read().endswith(end_mark)):
                image.load()
        return header


@contextmanager
def _blaming(name: object) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise UserError(f"{name}: not an image in a format that Pillow reads.") from None
    except Image.DecompressionBombError:
        raise UserError(f"{name}: is over the limit of {limits.MAX_PIXELS:,} pixels; tile it.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # Pillow's decoders raise all four
        raise UserError(f"{name}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    with _blaming(path), Image.open(path) as image:
        if image.width * image.height > limits.MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


def _header(image: Image.Image) -> Header:
    # Pillow turns a TIFF itself. PNG's own getexif would decode the whole image.
    tag = 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return Header((image.height, image.width), int(tag) if tag and tag in range(2, 9) else 1)


def _upright(image: Image.Image) -> Image.Image:
    return image if _header(image).orientation == 1 else ImageOps.exif_transpose(image)


def _to_rgb(image: Image.Image) -> NDArray[np.uint8]:
    if image.mode in _DEEP_MODES:  # Pillow's own conversion clips these at 255
        pixels = np.asarray(image)
        is_16_bit = image.mode == "I" and pixels.min() >= 0 and pixels.max() < 2**16
        return _array_to_rgb(pixels.astype(np.uint16) if is_16_bit else pixels)
    if "transparency" in image.info:
        image = image.convert("RGBA")  # straight to RGB, Pillow warns
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _array_to_rgb(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    shape = pixels.shape
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] > 4 or pixels.size == 0 or pixels.dtype.kind not in "buif":
        raise ValueError(f"it is {pixels.dtype} {shape}, not (height, width) numbers with 1 to 4 channels")
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1]
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:
        pixels = pixels >> 8
    elif pixels.dtype != np.uint8:
        low, high = float(pixels.min()), float(pixels.max())
        if not 0 <= low <= high <= 255:
            raise ValueError(f"its values run from {low:g} to {high:g}, not within 0 to 1 or 0 to 255")
        pixels = np.rint(pixels * (255.0 if pixels.dtype.kind in "bf" and high <= 1 else 1.0))
    return np.ascontiguousarray(np.broadcast_to(pixels, (*shape[:2], 3)).astype(np.uint8))
