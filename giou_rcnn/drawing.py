"""Draw boxes, labels and masks on an image, with Pillow."""

import colorsys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw

from giou_rcnn.data.images import ImageSource, read_image
from giou_rcnn.data.masks import Patch, decode_mask
from giou_rcnn.data.rotation import corners_of
from giou_rcnn.fonts import font_for

Colour = tuple[int, int, int]
Rectangle = tuple[float, float, float, float]

_GOLDEN_RATIO = 0.618033988749895
_MASK_OPACITY = 0.4
_LEGEND_LINES = 12
_LABELS_SHARE = 0.06  # of the image, so that on a crowded one the objects still show


def colour_of(index: int) -> Colour:
    """A colour for each class. Steps of the golden ratio keep neighbouring classes far apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb((0.56 + index * _GOLDEN_RATIO) % 1, 0.8, 0.95)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_boxes(
    image: ImageSource,
    boxes_xyxy: ArrayLike,
    labels: Sequence[str],
    colour_indices: Sequence[int] | NDArray[np.integer],
    masks: Iterable[Any] | None = None,
    class_names: Sequence[str] | Mapping[int, str] = (),
) -> Image.Image:
    """A copy of the image with the objects drawn on it.

    Boxes of five numbers are rotated ones.

    Each mask is a (height, width) array, a list of COCO polygons, an RLE or None. Earlier objects'
    labels get the better places; a label is left out if it is empty or there is no room for it. A legend
    then shows the `class_names` of the colours.
    """
    canvas = Image.fromarray(read_image(image))
    boxes = np.asarray(boxes_xyxy, dtype=np.float64)
    outlines = corners_of(boxes) if boxes.shape[1:] == (5,) else None
    boxes = boxes.reshape(-1, 4) if outlines is None else np.c_[outlines.min(axis=1), outlines.max(axis=1)]
    colours = [colour_of(int(index)) for index in colour_indices]
    for mask, colour in zip(masks, colours, strict=True) if masks is not None else ():
        if mask is not None:
            _draw_mask(canvas, mask, colour)

    draw = ImageDraw.Draw(canvas)
    scale = (canvas.width * canvas.height) ** 0.5
    commonest = Counter(map(int, colour_indices)).most_common(_LEGEND_LINES) if class_names else []
    legend = {index: class_names[index] for index, _ in commonest}
    font, legible = font_for("".join([*labels, *legend.values()]), max(10, round(scale / 42)))
    visible = []
    thickness = max(1, round(scale / 280))
    for row, (box, label, colour) in enumerate(zip(boxes, labels, colours, strict=True)):
        left, top, right, bottom = np.clip(box, 0, canvas.size * 2).round().tolist()
        if right > left and bottom > top:  # false for NaN too
            if outlines is None:
                draw.rectangle((left, top, right - 1, bottom - 1), outline=colour, width=thickness)
            else:
                draw.line(outlines[row, [0, 1, 2, 3, 0, 1]].ravel().tolist(), colour, thickness, "curve")
                left, top = np.clip(
                    outlines[row, outlines[row].sum(axis=1).argmin()], 0, canvas.size
                ).tolist()
            visible.append(((left, top, right, bottom), legible(label), colour))

    taken: list[Rectangle] = []
    for rectangle, label, colour in visible:
        _, _, text_width, text_height = font.getbbox(label)
        height = max(text_height, font.getbbox("Ag")[3]) + 2
        place = _free_place(rectangle, (text_width + 6, height), canvas.size, taken) if label else None
        if place and (len(taken) + 1) * (text_width + 6) * height < _LABELS_SHARE * scale**2:
            taken.append(place)
            _draw_label(draw, place, label, colour, font)
    if class_names and len(taken) < len(visible):
        _draw_legend(draw, {index: legible(name) for index, name in legend.items()}, font, canvas.height)
    return canvas


def _free_place(
    box: Rectangle, size: tuple[float, float], canvas_size: tuple[int, int], taken: list[Rectangle]
) -> Rectangle | None:
    """Above the box, inside its top or bottom edge, or below it: the first that covers no other label."""
    width, height = size
    left = max(0, min(box[0], canvas_size[0] - width))
    for top in (box[1] - height, box[1], box[3] - height, box[3]):
        right, bottom = left + width, top + height
        covers = any(left < r and x < right and top < b and y < bottom for x, y, r, b in taken)
        if top >= 0 and bottom <= canvas_size[1] and not covers:
            return left, top, right, bottom
    return None


def _draw_legend(draw: ImageDraw.ImageDraw, names: dict[int, str], font: Any, height: int) -> None:
    """From the bottom left corner upwards."""
    line = font.getbbox("Ag")[3] + 2
    for place, (index, name) in enumerate(reversed(names.items()), start=1):
        _draw_label(
            draw,
            (0, height - place * line, font.getbbox(name)[2] + 6, height - (place - 1) * line),
            name,
            colour_of(index),
            font,
        )


def _draw_label(draw: ImageDraw.ImageDraw, place: Rectangle, label: str, colour: Colour, font: Any) -> None:
    draw.rounded_rectangle((*place[:2], place[2] - 1, place[3] - 1), radius=2, fill=colour)
    is_light = np.dot(colour, (0.299, 0.587, 0.114)) > 140
    draw.text((place[0] + 3, place[1]), label, fill="black" if is_light else "white", font=font)


def _draw_mask(canvas: Image.Image, mask: Any, colour: Colour) -> None:
    if isinstance(mask, list | dict):
        mask = decode_mask(mask, canvas.height, canvas.width)
    x, y, pixels = mask if isinstance(mask, Patch) else (0, 0, np.asarray(mask) > 0.5)
    stencil = Image.fromarray(pixels.view(np.uint8))
    if bounds := stencil.getbbox():
        left, top, right, bottom = bounds
        covered = np.asarray(stencil.crop((left - 1, top - 1, right + 1, bottom + 1)))
        inside = (
            covered[1:-1, 1:-1]
            & covered[:-2, 1:-1]
            & covered[2:, 1:-1]
            & covered[1:-1, :-2]
            & covered[1:-1, 2:]
        )
        # The rim is opaque, so that touching objects of one class stay apart.
        opacity = covered[1:-1, 1:-1] * np.uint8(255) - inside * np.uint8(round(255 * (1 - _MASK_OPACITY)))
        canvas.paste(colour, (x + left, y + top), Image.fromarray(opacity))
