"""A small generated data set of coloured shapes, with boxes and masks, in COCO's format."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw

from giou_rcnn.files import write_json

# Each corner's distance from the centre, going round.
OUTLINES = {"circle": [1.0] * 32, "triangle": [1.15] * 3, "star": [1.15, 0.55] * 5}


def _outline(name: str, centre: NDArray[np.float64], radius: float, turn: float) -> NDArray[np.float64]:
    reach = radius * np.array(OUTLINES[name])
    angles = turn + np.linspace(0, 2 * np.pi, len(reach), endpoint=False)
    return centre + reach[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def _scene(random: np.random.Generator, size: int) -> tuple[Image.Image, list[dict[str, Any]]]:
    fine = 3  # drawn larger, then reduced, for smooth edges
    haze = random.integers(20, 90, (4, 4, 3), dtype=np.uint8)
    image = Image.fromarray(haze).resize((fine * size, fine * size), Image.Resampling.BICUBIC)
    objects = []
    for quarter in random.permutation(4)[: random.integers(2, 5)]:
        category = int(random.integers(len(OUTLINES)))
        centre = size * (0.27 + 0.46 * np.array(divmod(quarter, 2)) + random.uniform(-0.05, 0.05, 2))
        corners = _outline(
            list(OUTLINES)[category], centre, size * random.uniform(0.1, 0.19), random.uniform(0, 7)
        )
        colour = ImageColor.getrgb(f"hsl({random.integers(360)}, 70%, 65%)")
        ImageDraw.Draw(image).polygon((fine * corners).ravel().tolist(), fill=colour)
        low, high = corners.min(axis=0), corners.max(axis=0)
        box = np.concatenate([low, high - low])
        objects.append(
            {"category_id": category + 1, "bbox": box.tolist(), "segmentation": [corners.ravel().tolist()]}
        )
    return image.reduce(fine), objects


def generate_shapes(folder: Path, split: str, count: int, *, seed: int, size: int = 160) -> Path:
    """Write `count` images to folder/split/, and their labels to folder/split.json, which is returned."""
    random = np.random.default_rng(seed)
    (folder / split).mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(1, count + 1):
        image, objects = _scene(random, size)
        name = f"{split}/{image_id:04d}.png"
        image.save(folder / name)
        images.append({"id": image_id, "file_name": name, "width": size, "height": size})
        for shape in objects:
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, **shape})
    categories = [{"id": number, "name": name} for number, name in enumerate(OUTLINES, start=1)]
    path = folder / f"{split}.json"
    write_json(path, {"images": images, "annotations": annotations, "categories": categories}, indent=0)
    return path
