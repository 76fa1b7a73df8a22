"""Which values of 16-bit and float images are black and white. Files do not say how many bits they use."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.errors import UserError

# Whole numbers for images of integers, and floats for images of floats. Neither applies to the other kind.
PixelRange = tuple[Any, Any]

UNMEASURED = 0, 65536  # of the models of release 4cb9b70, which divided 16-bit values by 256
_NEARLY_BLACK = 4096
_FAR = 4  # times the width of a range
_OVERSHOOT = 0.1  # resampling and filters carry values a little past their range


def span_of(pixels: NDArray[Any]) -> PixelRange:
    """The least and the greatest value, leaving out stray ones."""
    finite = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels
    if not finite.size:
        raise ValueError("it has no finite value")
    values = _without_markers(finite.ravel())
    low, high = np.quantile(values[:: 1 + len(values) // 2**18], [0.001, 0.999])
    if high > low:  # hot pixels lie far beyond nearly all others
        values = values[(values >= low - _FAR * (high - low)) & (values <= high + _FAR * (high - low))]
    return values.min().item(), values.max().item()


def _without_markers(values: NDArray[Any]) -> NDArray[Any]:
    """A value such as -9999 or 65535 may mean "no data", over any area."""
    for marker in (values.max(), *([values.min()] if values.min() < 0 else [])):
        rest = values[values != marker]
        if rest.size and 0 < _FAR * (float(rest.max()) - float(rest.min())) < abs(
            float(marker) - rest.mean()
        ):
            values = rest
    return values


def as_kind_of(pixel_range: PixelRange, span: PixelRange | None) -> PixelRange:
    """For a range that the user has named, which applies however its numbers were written."""
    kind = type((span or pixel_range)[1])
    low, high = map(kind, pixel_range)
    return (low, high) if low < high else pixel_range


def refuse_far_outside(pixel_range: PixelRange | None, span: PixelRange | None, name: object) -> None:
    if pixel_range and span and type(pixel_range[1]) is type(span[1]):
        (low, high), reach = pixel_range, _FAR * (pixel_range[1] - pixel_range[0])
        if span[1] > high + reach or span[0] < low - reach or span[0] > high or span[1] < low:
            raise UserError(
                f"{name}: values run from {span[0]:g} to {span[1]:g}, but the model takes {low:g} for "
                f"black and {high:g} for white. Set GIOU.PIXEL_RANGE to these images' own black and white."
            )


def joined(spans: Iterable[PixelRange | None]) -> PixelRange | None:
    """Where a set has both kinds, the first one's."""
    found = [span for span in spans if span]
    alike = [span for span in found if type(span[1]) is type(found[0][1])]
    return (min(low for low, _ in alike), max(high for _, high in alike)) if alike else None


def _usual_range(low: Any, high: Any) -> PixelRange | None:
    if isinstance(high, int):
        return (0, 2 ** max(8, high.bit_length()) - 1) if low >= 0 else None
    return next(
        ((0.0, top) for top in (1.0, 255.0) if low >= -_OVERSHOOT * top and high <= (1 + _OVERSHOOT) * top),
        None,
    )


def range_of_set(span: PixelRange | None) -> PixelRange | None:
    """A usual range if the set fills a quarter of it. Else its own, as for heat or depth."""
    if span is None:
        return None
    (low, high), usual = span, _usual_range(*span)
    return usual if usual and high - low >= usual[1] / 4 else (low, high if high > low else low + 1)


def range_to_use(stored: PixelRange | None, span: PixelRange | None) -> PixelRange | None:
    """A model's own range, unless it has none for this kind of image. Then the images' own."""
    if not span or not stored:
        return stored or range_of_set(span)
    unknown = type(stored[1]) is not type(span[1]) or (stored == UNMEASURED and span[1] < _NEARLY_BLACK)
    return range_of_set(span) if unknown else stored


def to_8_bits(pixels: NDArray[Any], pixel_range: PixelRange | None) -> NDArray[np.uint8]:
    """Without a range for its kind, an image gets the smallest usual one that holds it."""
    if not pixel_range or isinstance(pixel_range[1], float) != (pixels.dtype.kind == "f"):
        low, high = span_of(pixels)
        if not (pixel_range := _usual_range(low, high)):
            raise ValueError(f"its values run from {low:g} to {high:g}, not within 0 to 1 or 0 to 255")
    low, high = pixel_range
    levels = (np.nan_to_num(pixels.astype(np.float32), nan=low) - low) * (255 / (high - low))
    return np.rint(levels).clip(0, 255).astype(np.uint8)
