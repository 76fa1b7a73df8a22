import os
import pickle

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from giou_rcnn.data import from_records, limits, read_dataset
from giou_rcnn.errors import UserError

BOXES = [[10, 20, 50, 30], [5, 5, 60, 40], [40, 30, 30, 20]]
TRIANGLE = [10, 20, 60, 20, 60, 50]


def every(part, **changes):
    def change(coco):
        for record in coco[part]:
            record.update({key: new(record.get(key)) for key, new in changes.items()})

    return change


def first(part, **changes):
    return lambda coco: coco[part][0].update(changes)


def ids_from_zero(coco):
    every("images", id=lambda n: n - 2)(coco)
    every("categories", id=lambda n: n - 2)(coco)
    every("annotations", id=lambda n: n - 1, image_id=lambda n: n - 2, category_id=lambda n: n - 2)(coco)


def bare(coco):
    del coco["info"]
    for record in coco["annotations"]:
        del record["area"], record["iscrowd"], record["id"]
    for record in coco["images"]:
        del record["height"], record["width"]


def roboflow_parent(coco):
    every("categories", supercategory=lambda _: "pets")(coco)
    coco["categories"].append({"id": 0, "name": "pets", "supercategory": "none"})


ORDINARY = {
    "ids from 0": ids_from_zero,
    "optional fields absent": bare,
    "unused parent": roboflow_parent,
    "unused namesake": lambda coco: coco["categories"].append({"id": 0, "name": "cat"}),
    "string image ids": every("images", id=str),
    "string category ids": every("categories", id=str),
    "string numbers": every("annotations", iscrowd=str, area=str, bbox=lambda box: list(map(str, box))),
    "floats throughout": every("annotations", image_id=float, category_id=float, iscrowd=float),
    "duplicate annotation ids": every("annotations", id=lambda _: 1),
    "empty polygon": every("annotations", segmentation=lambda _: [[]]),
    "windows paths": every("images", file_name=lambda name: f"C:\\Users\\me\\{name}"),
    "label studio paths": every("images", file_name=lambda name: f"/data/upload/1/{name}"),
    "other extension": every("images", file_name=lambda name: name.replace("jpg", "PNG")),
    "lists in another order": lambda coco: (coco["images"].reverse(), coco["categories"].reverse()),
}


def assert_clean(dataset, folder):
    assert dataset.class_names == ["dog", "cat"]
    assert dataset.image_files == [str(folder / "a.jpg"), str(folder / "b.jpg")]
    assert dataset.image_sizes.tolist() == [[60, 80]] * 2
    assert (dataset.image_index.tolist(), dataset.class_index.tolist()) == ([0, 0, 1], [0, 1, 1])
    assert (dataset.boxes.tolist(), dataset.areas.tolist()) == (BOXES, [1500, 2400, 600])
    assert dataset.trainable.all()
    assert (dataset.masks, dataset.mask_format, dataset.problems) == (None, None, [])


@pytest.mark.parametrize("variation", ORDINARY)
def test_an_ordinary_variation_reads_as_the_clean_file(coco, save, tmp_path, variation):
    ORDINARY[variation](coco)
    assert_clean(read_dataset(save(coco)), tmp_path)


def test_a_byte_order_mark_and_a_folder_that_holds_the_file(coco, save, tmp_path):
    save(coco, encoding="utf-8-sig")
    assert_clean(read_dataset(tmp_path), tmp_path)


@pytest.mark.parametrize("box", [[float("nan"), 20, 5, 5], [], None])
def test_an_unusable_box_is_dropped_counted_and_named(coco, save, box):
    coco["annotations"][0]["bbox"] = box
    dataset = read_dataset(save(coco))
    assert dataset.boxes.tolist() == BOXES[1:]
    (problem,) = dataset.problems
    assert problem.endswith("(1): annotation 1 of image 2")


REFUSED = {
    "duplicate image ids: 10": first("images", id="10"),
    r"a\.jpg is 80x60, not 160x60": first("images", width=160),
    "normalised.*annotation 1 of image 2": every("annotations", bbox=lambda box: [v / 80 for v in box]),
    "normalised.*annotation 3 of image 10": lambda coco: coco["annotations"][2].update(bbox=[0.5] * 4),
    "x1, y1, x2, y2": every("annotations", bbox=lambda b: [b[0], b[1], b[0] + b[2], b[1] + b[3]]),
    "most boxes are wholly outside": every("annotations", bbox=lambda box: [v * 20 for v in box]),
    "annotation 1 of image 2 has category_id 3": first("annotations", category_id=3),
    "bbox of 5 numbers": first("annotations", bbox=[1, 2, 3, 4, 45]),
    r"annotations\[0\]\.bbox": first("annotations", bbox="1 2 3 4"),
    "empty name": first("categories", name=" "),
    "all named 'cat'": first("categories", name="cat"),
    "both 'dog' and 'cat'": first("categories", id=10),
    "no image_id matches": every("annotations", image_id=lambda n: n + 100),
    r"1 of 2 images are not in .*c\.jpg.*--images": first("images", file_name="c.jpg"),
    "both lead to": first("images", file_name="elsewhere/b.jpg"),
    "over the limit": first("images", width=20_000, height=20_000),
    "mask of 60x80": first("annotations", segmentation={"size": [80, 60], "counts": [4000, 800]}),
    "Accepted: a COCO json": lambda coco: coco.pop("images"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_ambiguous_is_refused_with_file_and_cause(coco, save, cause):
    REFUSED[cause](coco)
    with pytest.raises(UserError, match=rf"labels\.json: .*{cause}"):
        read_dataset(save(coco))


@pytest.mark.parametrize("text", [b"", b'{"images": [', b"[]", b"[" * 100_000, b"\xff\xd8\xff"], ids=len)
def test_a_file_that_is_not_coco_is_refused(tmp_path, text):
    (tmp_path / "labels.json").write_bytes(text)
    with pytest.raises(UserError, match=r"labels\.json: not"):
        read_dataset(tmp_path)


def test_a_file_over_the_limit_is_refused_unread(coco, save):
    path = save(coco)
    os.truncate(path, limits.MAX_JSON_BYTES + 1)
    with pytest.raises(UserError, match="over the limit"):
        read_dataset(path)


@pytest.mark.parametrize("folder", ["val2017", "images/val2017", "val2017/images", "Images"])
def test_images_are_found_in_the_splits_own_folder(coco, save, tmp_path, folder):
    for place in ("train2017", folder):
        (tmp_path / place).mkdir(parents=True)
    for image in list(tmp_path.glob("*.jpg")):
        (tmp_path / "train2017" / image.name).hardlink_to(image)
        image.rename(tmp_path / folder / image.name)
    path = save(coco, "annotations/instances_val2017.json")
    assert_clean(read_dataset(path), tmp_path / folder)
    assert_clean(read_dataset(path, tmp_path / "train2017"), tmp_path / "train2017")


def test_crowds_and_ignored_objects_stay_but_are_not_trained_on(coco, save):
    coco["annotations"][0].update(iscrowd="1", segmentation={"size": [60, 80], "counts": [4000, 800]})
    coco["annotations"][1].update(ignore=1)
    coco["annotations"][2].update(segmentation=[TRIANGLE])
    dataset = read_dataset(save(coco))
    assert dataset.trainable.tolist() == [False, False, True]
    assert dataset.mask_format == "polygon"
    assert coco_mask.decode(dataset.masks[0]).sum() == 800
    assert pickle.loads(pickle.dumps(dataset)).masks[1:] == [None, [TRIANGLE]]


@pytest.mark.parametrize(
    "mask", [[TRIANGLE], TRIANGLE, [[[10, 20], [60, 20], [60, 50]]], [TRIANGLE, [1, 2, 3, 4]]]
)
def test_a_polygon_gives_its_object_an_absent_box_and_area(coco, save, mask):
    coco["annotations"][0].update(segmentation=mask, bbox=[], area=0)
    dataset = read_dataset(save(coco))
    assert (dataset.masks[0], dataset.boxes[0].tolist(), dataset.areas[0]) == ([TRIANGLE], BOXES[0], 750)


@pytest.mark.parametrize(
    "mask", [[[1, 2, 3]], [[*TRIANGLE[:5], float("nan")]], {"size": [60, 80], "counts": "52"}, "x.png"]
)
def test_a_damaged_mask_is_named_and_its_box_kept(coco, save, mask):
    coco["annotations"][0]["segmentation"] = mask
    dataset = read_dataset(save(coco))
    assert (dataset.boxes.tolist(), dataset.masks) == (BOXES, None)
    assert "annotation 1 of image 2" in dataset.problems[0]


def test_an_image_info_file_is_unlabelled(coco, save):
    del coco["annotations"]
    dataset = read_dataset(save(coco))
    assert (dataset.labelled, dataset.class_names, dataset.boxes.shape) == (False, ["dog", "cat"], (0, 4))


def test_classes_are_matched_by_name(coco, save):
    dataset = read_dataset(save(coco))
    matched = dataset.with_classes(["cat", "bird", "dog"])
    assert (matched.class_index.tolist(), matched.category_ids) == ([2, 0, 0], [10, 11, 2])
    assert (matched.object_slice(0), matched.object_slice(1)) == (slice(0, 2), slice(2, 3))
    with pytest.raises(UserError, match="objects of 'dog'"):
        dataset.with_classes(["cat", "Dog"])


def test_dataset_dicts_pass_through_the_same_checks(coco, tmp_path):
    def labelled(name, *objects):
        annotations = [{"category_id": c, "bbox": b, "bbox_mode": mode} for c, b, mode in objects]
        return {"file_name": tmp_path / name, "annotations": annotations}

    records = [
        labelled("a.jpg", (np.int64(0), np.float32([10, 20, 60, 50]), 0), (1, BOXES[1], 1)),
        labelled("b.jpg", (1, BOXES[2], 1)),
    ]
    assert_clean(from_records(records, ["dog", "cat"]), tmp_path)
    with pytest.raises(UserError, match="category_id 1"):
        from_records(records, ["dog"])
    with pytest.raises(UserError, match="record 0: bbox_mode 4"):
        from_records([labelled("a.jpg", (0, [1, 2, 3, 4, 5], 4))], ["dog"])
    records[1]["annotations"][0]["segmentation"] = mask = np.eye(60, 80, dtype=bool)
    dataset = from_records(records, ["dog", "cat"])
    assert dataset.mask_format == "bitmask"
    assert (coco_mask.decode(dataset.masks[2]) == mask).all()
