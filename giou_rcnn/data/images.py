"""Image files to 8-bit RGB pixels, and a cheap look at a file before it is needed."""

import io
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageSequence, JpegImagePlugin, UnidentifiedImageError

from giou_rcnn.data import limits
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.orientation import as_upright
from giou_rcnn.data.pixel_range import PixelRange, span_of, to_8_bits
from giou_rcnn.errors import UserError

ImageSource = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any]

# limits.MAX_PIXELS takes this warning's place; a scoped filter would not be safe in threads.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

pillow_heif.register_heif_opener()

_END_MARKS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_DEEP_MODES = ("I;16", "I;16L", "I;16B", "I;16N", "I", "F")


class Header(NamedTuple):
    stored_size: tuple[int, int]  # height, width
    orientation: int  # EXIF's: 1 is upright, and 5 to 8 swap the sides
    value_span: PixelRange | None = None  # of an image that is not 8-bit
    pages: int = 1

    @property
    def upright_size(self) -> tuple[int, int]:
        height, width = self.stored_size
        return (width, height) if self.orientation >= 5 else (height, width)


def read_image(source: ImageSource, pixel_range: PixelRange | None = None) -> NDArray[np.uint8]:
    """(height, width, 3) RGB pixels, turned upright as EXIF says. An array is taken to be RGB or grey."""
    if isinstance(source, np.ndarray):
        with _blaming("image array"):
            return _to_rgb(source, pixel_range)
    if isinstance(source, Image.Image):
        with _blaming(getattr(source, "filename", "") or "image"):
            return _to_rgb(as_upright(_values(source), _orientation(source)), pixel_range)
    if not isinstance(source, str | bytes | os.PathLike):
        raise UserError(
            f"An image is a path, a file's bytes, a PIL image or a (height, width, 3) NumPy array, "
            f"not a {type(source).__name__}."
        )
    with _opened(source) as image:
        return _to_rgb(as_upright(_values(image), _orientation(image)), pixel_range)


def read_pages(path: str | os.PathLike[str]) -> Iterator[NDArray[Any]]:
    """The upright values of each page of a TIFF, GIF or the like, for `read_image` to take."""
    with _opened(path) as image:
        for page in ImageSequence.Iterator(image):
            if page.width * page.height > limits.MAX_PIXELS:
                raise Image.DecompressionBombError
            yield as_upright(_values(page), _orientation(page))


def read_dataset_image(dataset: Dataset, index: int) -> NDArray[np.uint8]:
    """The image in its labels' frame: upright, unless only the stored pixels have the stated size."""
    path, size = dataset.image_files[index], tuple(dataset.image_sizes[index].tolist())
    with _opened(path) as image:
        header = Header((image.height, image.width), _orientation(image))
        if size == header.upright_size or 0 in size:
            return _to_rgb(as_upright(_values(image), header.orientation), dataset.pixel_range)
        if size == header.stored_size:
            return _to_rgb(_values(image), dataset.pixel_range)
    height, width = header.upright_size
    raise UserError(f"{path}: is {width}x{height}, but {dataset.source} says {size[1]}x{size[0]}.")


def read_reduced(path: str, side: int, pixel_range: PixelRange | None) -> NDArray[np.uint8]:
    """As `read_image`, but a JPEG is decoded only as far as sides of this length need."""
    with _opened(path) as image:
        image.draft("RGB", (side, side))
        return _to_rgb(as_upright(_values(image), _orientation(image)), pixel_range)


def probe_image(path: str, whole: bool = True) -> Header:
    """Read the header and make sure the file is whole, decoding it only if its end does not show that."""
    with _opened(path) as image:
        pages = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a camera's preview is no page
        header = Header((image.height, image.width), _orientation(image), pages=pages)
        if image.mode in _DEEP_MODES or _is_deep_colour(image):
            return header._replace(value_span=span_of(_colours(_values(image))))
        if whole and not _ends_properly(image):
            image.load()
        return header


def _ends_properly(image: Any) -> bool:
    if not (end_mark := _END_MARKS.get(image.format)):
        return False
    image.fp.seek(-len(end_mark), os.SEEK_END)
    return bool(image.fp.read() == end_mark)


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
def _opened(source: str | os.PathLike[str] | bytes) -> Iterator[Image.Image]:
    with _blaming("image bytes" if isinstance(source, bytes) else source), _open(source) as image:
        if image.width * image.height > limits.MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


def _open(source: str | os.PathLike[str] | bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
    except UnidentifiedImageError:
        return _JpegWithFaultyExif.of(source if isinstance(source, bytes) else Path(source).read_bytes())


class _JpegWithFaultyExif(JpegImagePlugin.JpegImageFile):
    """Pillow refuses a whole JPEG when it cannot read the resolution in its EXIF data."""

    def _read_dpi_from_exif(self) -> None:
        pass

    @classmethod
    def of(cls, content: bytes) -> Image.Image:
        try:
            return cls(io.BytesIO(content))
        except SyntaxError:
            raise UnidentifiedImageError from None


def _orientation(image: Image.Image) -> int:
    # Pillow turns a TIFF itself. PNG's own getexif would decode the whole image.
    try:
        tag = 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # viewers show such an image as it is stored
        tag = 1
    return int(tag) if tag and tag in range(2, 9) else 1


def _is_deep_colour(image: Image.Image) -> bool:
    """Pillow would keep only the high byte of each value."""
    tiles = getattr(image, "tile", None)
    return (
        image.mode in ("RGB", "RGBA")
        and bool(tiles and ";16" in str(tiles[0].args))
        and image.format in ("PNG", "TIFF")
    )


def _values(image: Any) -> NDArray[Any]:
    if _is_deep_colour(image):
        import cv2

        image.fp.seek(0)
        content, page = np.frombuffer(image.fp.read(), np.uint8), image.tell()
        is_whole, pages = cv2.imdecodemulti(content, cv2.IMREAD_UNCHANGED, range=(page, page + 1))
        if not is_whole:
            raise ValueError("it is truncated or damaged")
        values = pages[0]
        return values[..., 2::-1] if values.ndim == 3 else values
    if image.mode in _DEEP_MODES:  # Pillow's own conversion clips these at 255
        return np.asarray(image)
    if "transparency" in image.info:
        image = image.convert("RGBA")  # straight to RGB, Pillow warns
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _colours(pixels: NDArray[Any]) -> NDArray[Any]:
    """One channel or three, without alpha."""
    shape = pixels.shape
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] > 4 or pixels.size == 0 or pixels.dtype.kind not in "buif":
        raise ValueError(f"it is {pixels.dtype} {shape}, not (height, width) numbers with 1 to 4 channels")
    return pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1]


def _to_rgb(pixels: NDArray[Any], pixel_range: PixelRange | None) -> NDArray[np.uint8]:
    pixels = _colours(pixels)
    if pixels.dtype != np.uint8:
        pixels = pixels * np.uint8(255) if pixels.dtype == bool else to_8_bits(pixels, pixel_range)
    return np.ascontiguousarray(pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2))
