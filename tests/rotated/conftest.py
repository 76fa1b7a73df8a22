import numpy as np
import pytest
from PIL import Image, ImageDraw
from rotated.geometry import polygon_of


@pytest.fixture(scope="session")
def bars(tmp_path_factory):
    """DOTA's layout, with one white bar at any angle in each black image."""
    root, random = tmp_path_factory.mktemp("bars"), np.random.default_rng(0)
    for split, count in ("train", 40), ("val", 8):
        for folder in "images", "labelTxt":
            (root / split / folder).mkdir(parents=True)
        for number in range(count):
            box = [*random.uniform(24, 40, 2), random.uniform(30, 40), random.uniform(12, 18)]
            corners = np.ravel(polygon_of([*box, random.uniform(-90, 90)]).exterior.coords[:4]).tolist()
            image = Image.new("RGB", (4 * 80, 4 * 64))
            ImageDraw.Draw(image).polygon([4 * each for each in corners], "white")
            image.reduce(4).save(root / split / f"images/{split}{number}.png")
            (root / split / f"labelTxt/{split}{number}.txt").write_text(
                " ".join(map(str, [*corners, "bar 0"]))
            )
    return root
