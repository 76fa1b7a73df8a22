import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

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


def test_roughly_resized_photos_with_their_labels_are_copies_and_letterboxed_ones_are_named(
    real_data, tmp_path
):
    import cv2

    train, records = read_dataset(real_data / "coco_tiny/annotations/instances_val2017.json"), []
    for image in range(20):
        pixels, boxes = cv2.imread(train.image_files[image]), train.boxes[train.object_slice(image)]
        cv2.imwrite(str(file := tmp_path / f"{image}.jpg"), cv2.resize(pixels, (224, 224)))
        boxes = boxes * 224 / np.tile(pixels.shape[1::-1], 2)
        records.append(
            {
                "file_name": file,
                "annotations": [{"bbox": box, "bbox_mode": 1, "category_id": 0} for box in boxes],
            }
        )
    assert [each.is_copy for each in leaks.shared_images(from_records(records, ["thing"]), [train])] == [
        True
    ] * 20
    boxed = [
        ImageOps.pad(Image.open(file).convert("RGB"), (640, 640), color=(114,) * 3)
        for file in train.image_files[:20]
    ]
    assert len(leaks.shared_images(as_dataset(tmp_path / "boxed", boxed), [train])) >= 16


def test_a_small_thing_that_moves_in_a_large_frame_makes_no_copy(tmp_path):
    def frame(x):
        image = Image.fromarray(probe_image(1080, 1920))
        ImageDraw.Draw(image).rectangle((x, 500, x + 12, 512), "white")
        return image

    train, val = (as_dataset(tmp_path / str(x), [frame(x)]) for x in (300, 900))
    assert [each.is_copy for each in leaks.shared_images(val, [train])] == [False]


def test_a_dim_sparse_picture_with_an_object_is_not_blank(tmp_path):
    image = Image.new("L", (1024, 1024))
    image.paste(20, (500, 500, 506, 506))
    sets = []
    for name in "ab":
        image.save(tmp_path / f"{name}.png")
        label = {"bbox": [500, 500, 6, 6], "bbox_mode": 1, "category_id": 0}
        sets.append(from_records([{"file_name": tmp_path / f"{name}.png", "annotations": [label]}], ["spot"]))
    assert [each.is_copy for each in leaks.shared_images(sets[0], sets[1:])] == [True]
