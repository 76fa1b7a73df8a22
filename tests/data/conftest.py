import json

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def pixels():
    """60 rows by 80 columns."""
    return np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)


@pytest.fixture
def coco(tmp_path, pixels):
    """A clean COCO file's contents, with its images in tmp_path."""
    for name in ("a.jpg", "b.jpg"):
        Image.fromarray(pixels).save(tmp_path / name)
    objects = [(2, 2, [10, 20, 50, 30]), (2, 10, [5, 5, 60, 40]), (10, 10, [40, 30, 30, 20])]
    return {
        "info": {},
        "images": [
            {"id": 2, "file_name": "a.jpg", "height": 60, "width": 80},
            {"id": 10, "file_name": "b.jpg", "height": 60, "width": 80},
        ],
        "annotations": [
            {"id": n, "image_id": i, "category_id": c, "bbox": b, "area": b[2] * b[3], "iscrowd": 0}
            for n, (i, c, b) in enumerate(objects, 1)
        ],
        "categories": [{"id": 2, "name": "dog"}, {"id": 10, "name": "cat"}],
    }


@pytest.fixture
def save(tmp_path):
    def save(contents, name="labels.json", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(contents), encoding=encoding)
        return path

    return save
