"""Labels mean what their author meant, and what a score leaves out is counted."""

import pytest
from metrics.references import run_pycocotools
from PIL import Image

from giou_rcnn.data import checks, read_dataset
from giou_rcnn.data.detections import read_detections
from giou_rcnn.errors import UserError
from giou_rcnn.metrics import evaluate

XML = (
    "<annotation><object><name>cat</name><bndbox><xmin>{}</xmin><ymin>{}</ymin>"
    "<xmax>{}</xmax><ymax>{}</ymax></bndbox></object></annotation>"
)


def found_in(coco):
    return [
        {key: own[key] for key in own if key not in ("id", "area")} | {"score": 0.9}
        for own in coco["annotations"]
    ]


def score(save, coco, found):
    dataset = read_dataset(save(coco))
    return evaluate(dataset, read_detections(save(found, "found.json"), dataset))


def outline(x, y, width, height):
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


@pytest.mark.parametrize("box", [[60, 20, -50, 30], [10, 50, 50, -30], [60, 50, -50, -30]])
def test_a_box_drawn_backwards_is_that_box(save, coco, box):
    found = found_in(coco)
    coco["annotations"][0]["bbox"] = box
    assert score(save, coco, found)["bbox"]["AP"] == 100
    assert read_dataset(save(coco)).trainable.all()


def test_a_voc_box_drawn_backwards_is_that_box(tmp_path):
    (tmp_path / "a.xml").write_text(XML.format(30, 40, 11, 21))
    assert read_dataset(tmp_path / "a.xml", check_images=False).boxes.tolist() == [[10, 20, 20, 20]]


@pytest.mark.parametrize(
    "change", [{"bbox": [5, 5, 0, 40], "area": 0}, {"bbox": [90, 5, 60, 40]}, {"ignore": 1}]
)
def test_an_object_that_is_not_learnt_is_scored_as_pycocotools_does(save, coco, change):
    found = found_in(coco)[::2]
    coco["annotations"][1] |= change
    expected = 100 * run_pycocotools(coco, found, "bbox").stats[0]
    assert score(save, coco, found)["bbox"]["AP"] == pytest.approx(expected) != 100
    assert read_dataset(save(coco)).trainable.tolist() == [True, False, True]


def test_dropped_objects_are_counted_in_the_results(save, coco):
    found = found_in(coco)
    coco["annotations"] += [
        coco["annotations"][0] | {"bbox": None},
        coco["annotations"][0] | {"image_id": 99},
    ]
    assert score(save, coco, found)["left_out"] == {
        "objects_without_a_box": 1,
        "objects_of_unlisted_images": 1,
    }


def test_an_object_without_a_mask_neither_counts_nor_penalises(save, coco):
    for own in coco["annotations"]:
        own["segmentation"] = outline(*own["bbox"])
    found = found_in(coco)
    found[1] |= {"score": 1, "segmentation": [[5, 5, 62, 5, 5, 44]]}
    del coco["annotations"][1]["segmentation"]
    results = score(save, coco, found)
    assert (results["segm"]["AP"], results["left_out"]) == (100, {"objects_without_a_mask": 1})


@pytest.mark.parametrize("degrees", [90, 30, -200.5])
def test_cvats_rotation_gives_the_turned_boxs_extent(save, coco, degrees):
    from shapely import affinity, box

    coco["annotations"][2]["attributes"] = {"occluded": False, "rotation": degrees}
    x, y, width, height = read_dataset(save(coco)).boxes[2]
    assert [x, y, x + width, y + height] == pytest.approx(
        affinity.rotate(box(40, 30, 70, 50), degrees).bounds
    )


def test_a_class_of_nothing_but_crowds_is_named(save, coco):
    coco["annotations"][0]["iscrowd"] = 1
    assert read_dataset(save(coco)).problems[0].endswith("(1): dog")


@pytest.mark.parametrize("most_measured", [0, 100])
def test_boxes_that_miss_their_masks_are_named_or_refused(save, coco, monkeypatch, most_measured):
    monkeypatch.setattr(checks, "_MOST_MEASURED_MASKS", most_measured)
    for own in coco["annotations"]:
        own["segmentation"] = outline(*own["bbox"])
    coco["annotations"][2]["bbox"] = [0, 0, 30, 20]
    assert read_dataset(save(coco)).problems == [
        "boxes that miss most of their own mask (1): annotation 3 of image 10"
    ]
    coco["annotations"][0]["bbox"] = [30, 0, 50, 30]
    with pytest.raises(UserError, match="most boxes miss their own masks"):
        read_dataset(save(coco))


@pytest.mark.parametrize("labels", ["ImageSets/Main/all.txt", "Annotations"])
def test_voc_files_in_subfolders_are_read(tmp_path, labels):
    for name, right in ("x/1", 20), ("y/1", 30):
        for folder in "Annotations", "JPEGImages":
            (tmp_path / folder / name).parent.mkdir(parents=True)
        (tmp_path / f"Annotations/{name}.xml").write_text(XML.format(1, 1, right, 20))
        Image.new("RGB", (40, 40)).save(tmp_path / f"JPEGImages/{name}.jpg")
    (tmp_path / "ImageSets/Main").mkdir(parents=True)
    (tmp_path / "ImageSets/Main/all.txt").write_text("x/1\nJPEGImages/y/1.jpg\n")
    dataset = read_dataset(tmp_path / labels)
    assert dataset.boxes[:, 2].tolist() == [20, 30]
    assert dataset.image_files == [str(tmp_path / f"JPEGImages/{name}/1.jpg") for name in "xy"]


def test_an_image_without_an_xml_file_is_named(coco, tmp_path):
    (tmp_path / "a.xml").write_text(XML.format(1, 1, 20, 20))
    assert read_dataset(tmp_path).problems == [f"images left out, having no labels (1): {tmp_path}/b.jpg"]
