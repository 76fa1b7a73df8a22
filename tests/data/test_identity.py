"""No image or class is taken for another."""

import os

import numpy as np
import pytest
from PIL import Image

from giou_rcnn.data import limits, read_dataset
from giou_rcnn.data.detections import read_detections
from giou_rcnn.data.masks import encode_mask
from giou_rcnn.errors import UserError
from giou_rcnn.metrics import evaluate


def perfect(coco, names, **image):
    """The labels as detections in a data set's form, with images numbered backwards."""
    ids = {own["id"]: len(names) - place for place, own in enumerate(coco["images"])}
    images = [
        own | {"id": ids[own["id"]], "file_name": name} | image
        for own, name in zip(coco["images"], names, strict=True)
    ]
    found = [own | {"image_id": ids[own["image_id"]], "score": 0.9} for own in coco["annotations"]]
    return {"images": images, "categories": coco["categories"], "annotations": found}


def score(save, coco, found):
    dataset = read_dataset(save(coco), check_images=False)
    return evaluate(dataset, read_detections(save(found, "found.json"), dataset))


@pytest.fixture
def twins(coco):
    coco["images"][0]["file_name"], coco["images"][1]["file_name"] = "left/0.jpg", "right/0.jpg"
    return coco


@pytest.mark.parametrize(
    "names",
    [
        ("left/0.jpg", "right/0.jpg"),
        ("/srv/left/0.jpg", "D:\\right\\0.jpg"),
        ("x/Left/0.png", "x/right/0.JPG"),
    ],
)
def test_the_longest_tail_decides(save, twins, names):
    assert score(save, twins, perfect(twins, names))["bbox"]["AP"] == 100


def test_an_exact_name_beats_a_loose_one(save, coco):
    coco["images"][1]["file_name"] = "a.png"
    assert score(save, coco, perfect(coco, ["p/a.jpg", "p/a.png"]))["bbox"]["AP"] == 100


@pytest.mark.parametrize(
    ("names", "image", "message"),
    [
        (("/up/0.jpg", "right/0.jpg"), {}, "unknown image.*up/0.jpg.*left/0.jpg"),
        (("0.jpg", "up/0.jpg"), {}, "left/0.jpg.* or .*right/0.jpg"),
        (("a/left/0.jpg", "b/left/0.jpg"), {}, "both .*a/left.*b/left"),
        (("left/0.jpg", "right/1.jpg"), {}, "unknown image.*right/1.jpg"),
        (("left/0.jpg", "right/0.jpg"), {"width": 160, "height": 120}, "160.*another size.*80x60"),
    ],
)
def test_doubt_is_refused_with_both_records(save, twins, names, image, message):
    with pytest.raises(UserError, match=message):
        score(save, twins, perfect(twins, names, **image))


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"category_name": "cat"}, "'cat', but that id stands for 'dog'"),
        ({"file_name": "b.jpg"}, "b.jpg, but.*a.jpg"),
    ],
)
def test_what_a_result_states_beside_its_ids_must_agree(save, coco, stated, message):
    with pytest.raises(UserError, match=message):
        score(save, coco, [coco["annotations"][0] | {"score": 1} | stated])


def test_other_classes_and_unseen_images_are_counted(save, coco):
    found = perfect(coco, ["a.jpg", "b.jpg"])
    found["categories"] = [*coco["categories"], {"id": 3, "name": "bird"}]
    found["annotations"][2:] = [found["annotations"][0] | {"category_id": 3}]
    del found["images"][1]
    expected = {"detections_of_other_classes": 1, "images_never_given_to_the_detector": 1}
    assert score(save, coco, found)["left_out"] == expected


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_detections_on_a_turned_image_meet_labels_on_the_stored_one(save, coco, orientation):
    from PIL import ImageOps

    found = perfect(coco, ["a.jpg", "b.jpg"], width=60, height=80, orientation=orientation)
    for label, detection in zip(coco["annotations"], found["annotations"], strict=True):
        x, y, width, height = label["bbox"]
        mask = np.zeros((60, 80), np.uint8)
        mask[y : y + height, x : x + width] = 1
        label["segmentation"] = encode_mask(mask)
        image = Image.fromarray(mask)
        image.getexif()[0x0112] = orientation
        turned = ImageOps.exif_transpose(image)
        left, top, right, bottom = turned.getbbox()
        detection.update(
            bbox=[left, top, right - left, bottom - top], segmentation=encode_mask(np.array(turned))
        )
    results = score(save, coco, found)
    assert results["bbox"]["AP"] == results["segm"]["AP"] == 100


def test_ids_saved_as_text_break_ties_as_numbers_do(save, coco):
    found = [
        coco["annotations"][2] | {"score": 1},
        coco["annotations"][1] | {"score": 1, "bbox": [0, 0, 2, 2]},
    ]
    expected = score(save, coco, found)["bbox"]["AP"]
    for image in coco["images"]:
        image["id"] = str(image["id"])
    assert score(save, coco, found)["bbox"]["AP"] == expected


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_label_masks_are_not_taken_for_the_photos(save, coco, tmp_path, suffix):
    for folder in "images/test", "annotations/test":
        (tmp_path / folder).mkdir(parents=True)
    for photo in list(tmp_path.glob("*.jpg")):
        Image.new("L", (80, 60)).save(tmp_path / f"annotations/test/{photo.stem}.{suffix}")
        photo.rename(tmp_path / "images/test" / photo.name)
    assert read_dataset(save(coco, "annotations/test.json")).image_folder == str(tmp_path / "images/test")


@pytest.mark.parametrize("folder", ["val2014", "valid"])
def test_a_splits_folder_may_carry_a_year(save, coco, tmp_path, folder):
    (tmp_path / folder).mkdir()
    for photo in list(tmp_path.glob("*.jpg")):
        photo.rename(tmp_path / folder / photo.name)
    assert read_dataset(save(coco, "annotations/mine_val.json")).image_folder == str(tmp_path / folder)


def test_detections_over_the_limit_are_refused_unread(save, coco):
    os.truncate(path := save([], "found.json"), limits.MAX_DETECTIONS_BYTES + 1)
    with pytest.raises(UserError, match="over the limit"):
        read_detections(path, read_dataset(save(coco)))


def test_a_class_is_the_same_however_its_accents_are_encoded_or_its_id_is_written(save, coco):
    found = perfect(coco, ["a.jpg", "b.jpg"])
    found["categories"] = [{"id": 2.0, "name": "Ka\u0308fer"}, coco["categories"][1]]
    coco["categories"][0]["name"] = "K\u00e4fer"
    assert score(save, coco, found)["bbox"]["AP"] == 100
    assert read_dataset(save(coco)).with_classes(["cat", "Ka\u0308fer"]).class_index.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("categories", {"name": "Dog"}, "'Dog'.* contradicts .*'dog'"),
        ("images", {"id": 1}, "have the same id"),
    ],
)
def test_a_file_that_contradicts_itself_or_the_classes_is_refused(save, coco, part, change, message):
    found = perfect(coco, ["a.jpg", "b.jpg"])
    found[part] = [found[part][0] | change, found[part][1]]
    with pytest.raises(UserError, match=message):
        score(save, coco, found)
