"""Draw boxes, labels and masks on an image, with Pillow."""

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from pycocotools import mask as coco_mask

from giou_rcnn.data.images import ImageSource, read_image

Colour = tuple[int, int, int]
Rectangle = tuple[float, float, float, float]

_GOLDEN_RATIO = 0.618033988749895
_MASK_OPACITY = 0.4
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
    masks: Sequence[Any] | NDArray[Any] | None = None,
) -> Image.Image:
    """A copy of the image with the objects drawn on it.

    Each mask is a (height, width) array, a list of COCO polygons, an RLE or None. Earlier objects'
    labels get the better places; a label is left out if it is empty or there is no room for it.
    """
    canvas = Image.fromarray(read_image(image))
    boxes = np.asarray(boxes_xyxy, dtype=np.float64).reshape(-1, 4)
    colours = [colour_of(int(index)) for index in colour_indices]
    for mask, colour in zip(masks, colours, strict=True) if masks is not None else ():
        if mask is not None:
            _draw_mask(canvas, mask, colour)

    draw = ImageDraw.Draw(canvas)
    scale = (canvas.width * canvas.height) ** 0.5
    font = ImageFont.load_default(max(10, round(scale / 42)))
    visible = []
    for box, label, colour in zip(boxes, labels, colours, strict=True):
        left, top, right, bottom = np.clip(box, 0, canvas.size * 2).round().tolist()
        if right > left and bottom > top:  # false for NaN too
            draw.rectangle(
                (left, top, right - 1, bottom - 1), outline=colour, width=max(1, round(scale / 280))
            )
            visible.append(((left, top, right, bottom), label, colour))

    taken: list[Rectangle] = []
    for rectangle, label, colour in visible:
        _, _, text_width, text_height = font.getbbox(label)
        height = max(text_height, font.getbbox("Ag")[3]) + 2
        place = _free_place(rectangle, (text_width + 6, height), canvas.size, taken) if label else None
        if place and (len(taken) + 1) * (text_width + 6) * height < _LABELS_SHARE * scale**2:
            taken.append(place)
            draw.rounded_rectangle((*place[:2], place[2] - 1, place[3] - 1), radius=2, fill=colour)
            is_light = np.dot(colour, (0.299, 0.587, 0.114)) > 140
            draw.text((place[0] + 3, place[1]), label, fill="black" if is_light else "white", font=font)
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


def _draw_mask(canvas: Image.Image, mask: Any, colour: Colour) -> None:
    if isinstance(mask, list):
        mask = coco_mask.merge(coco_mask.frPyObjects(mask, canvas.height, canvas.width))
    if isinstance(mask, dict):
        mask = coco_mask.decode(mask)
    stencil = Image.fromarray((np.asarray(mask) > 0.5).astype(np.uint8) * 255)
    if bounds := stencil.getbbox():
        left, top, right, bottom = bounds
        region = (left - 1, top - 1, right + 1, bottom + 1)
        stencil = stencil.crop(region)
        inside = np.asarray(stencil.filter(ImageFilter.MinFilter(3))) > 0
        # The rim is opaque, so that touching objects of one class stay apart.
        opacity = np.asarray(stencil) * np.where(inside, _MASK_OPACITY, 1.0)
        canvas.paste(colour, region, Image.fromarray(opacity.astype(np.uint8)))
