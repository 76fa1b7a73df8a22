import numpy as np
import pytest
from PIL import Image, ImageDraw

from giou_rcnn.data import from_records, leaks, read_dataset
from giou_rcnn.export.check import probe_image


def as_dataset(folder, images, **options):
    folder.mkdir()
    for number, image in enumerate(images):
        image.save(folder / f"{number}.jpg", **options)
    return from_records([{"file_name": folder / f"{number}.jpg"} for number in range(len(images))], ["thing"])


def frames(places):
    """A fixed camera, with one small thing that moves."""
    for x, y in places:
        frame = Image.fromarray(probe_image(240, 320))
        ImageDraw.Draw(frame).rectangle((x, y, x + 8, y + 8), "white")
        yield frame


@pytest.mark.parametrize(
    "source", ["coco_tiny/annotations/instances_val2017.json", "bccd/ImageSets/Main/val.txt"]
)
@pytest.mark.parametrize(("scale", "quality"), [(1, 60), (0.5, 85), (1.7, 75)])
def test_resized_and_resaved_photos_are_copies(real_data, tmp_path, source, scale, quality):
    train = read_dataset(real_data / source)
    photos = [Image.open(file).convert("RGB") for file in train.image_files[:20]]
    resized = [photo.resize((round(scale * photo.width), round(scale * photo.height))) for photo in photos]
    shared = leaks.shared_images(as_dataset(tmp_path / "val", resized, quality=quality), [train])
    assert [each.other_file for each in shared if each.is_copy] == train.image_files[:20]


def test_frames_of_a_fixed_camera_are_near_copies_and_cost_no_more_each(tmp_path, monkeypatch):
    places = np.random.default_rng(0).permutation(
        [(x, y) for x in range(0, 300, 20) for y in range(0, 220, 20)]
    )
    train = as_dataset(tmp_path / "train", list(frames(places[:120])), quality=90)
    val = as_dataset(tmp_path / "val", list(frames(places[119:130])), quality=80)
    compared, confirm = [], leaks._confirm
    monkeypatch.setattr(leaks, "_confirm", lambda *pair: compared.append(1) or confirm(*pair))
    assert [each.is_copy for each in leaks.shared_images(val, [train])] == [True] + [False] * 10
    assert len(compared) <= 3 * 11


def test_unlike_and_blank_pictures_are_not_shared(tmp_path):
    train, val = (
        as_dataset(
            tmp_path / str(side), [Image.fromarray(probe_image(side, side)), Image.new("RGB", (50, 50))]
        )
        for side in (100, 101)
    )
    assert leaks.shared_images(val, [train]) == []
