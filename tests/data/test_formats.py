"""Each tool's own format, against values worked out by hand or by shapely."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from shapely import affinity, box

from giou_rcnn.data import read_dataset
from giou_rcnn.data.masks import decode_mask
from giou_rcnn.data.reading import own_validation, with_split
from giou_rcnn.data.rotation import corners_of
from giou_rcnn.errors import UserError

LINE = "1 0.5 0.5 0.25 0.5\n"
OBJECT = ("dog", [30, 15, 20, 30])


@pytest.fixture
def lay(tmp_path, pixels):
    def lay(files):
        for name, content in files.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                Image.fromarray(pixels).save(path)
            else:
                path.write_text(content if isinstance(content, str) else json.dumps(content), newline="")
        return tmp_path

    return lay


def objects(dataset):
    names = [dataset.class_names[index] for index in dataset.class_index]
    return list(zip(names, dataset.boxes.round(4).tolist(), strict=True))


def turned(origin="center"):
    """The corners of OBJECT after 30 degrees clockwise on the screen, where y points down."""
    return np.array(affinity.rotate(box(30, 15, 50, 45), 30, origin).exterior.coords)[[3, 0, 1, 2]]


def assert_turned(dataset, corners):
    found = corners_of(dataset.rotated_boxes)[0]
    np.testing.assert_allclose(sorted(found.tolist()), sorted(corners.tolist()), atol=1e-6)
    np.testing.assert_allclose(dataset.boxes[0], [*corners.min(axis=0), *np.ptp(corners, axis=0)], atol=1e-6)


@pytest.mark.parametrize(
    "description",
    [
        "train: ../train/images\nnames: [cat, dog]",
        "path: /elsewhere/pets\ntrain: train/images\nnames: {0: cat, 1: dog}",
        "train: [train/images]\nnames:\n  1: dog\n  0: cat",
        "train: list.txt\nnames: [cat, dog]",
        "\ufefftrain: C:\\pets\\train\\images\r\nnames: [cat, dog]",
    ],
)
def test_a_data_yaml_in_its_usual_spellings(lay, description):
    folder = lay(
        {
            "data.yaml": description,
            "train/images/a.jpg": None,
            "train/labels/a.txt": LINE,
            "list.txt": "./train/images/a.jpg",
        }
    )
    for path in "data.yaml", ".", "train", "train/images", "train/labels":
        assert objects(read_dataset(folder / path)) == [OBJECT]


def test_yolo_files_beside_their_images_with_backgrounds(lay):
    files = {"classes.txt": "cat\ndog\n", "a.txt": LINE, "b.txt": "", "gone.txt": LINE}
    dataset = read_dataset(lay(files | dict.fromkeys(("a.jpg", "b.jpg", "c.png"))))
    assert (objects(dataset), dataset.image_ids) == ([OBJECT], ["a", "b", "c"])
    assert [name in line for name, line in zip(("c.png", "gone.txt"), dataset.problems, strict=True)] == [
        True
    ] * 2


def test_class_names_that_yaml_would_change_stay_text(lay):
    folder = lay({"data.yaml": "train: images\nnames: [no, 007]", "images/a.jpg": None, "labels/a.txt": LINE})
    assert read_dataset(folder).class_names == ["no", "007"]


def test_a_data_yaml_names_its_splits(lay):
    files = {
        "data.yaml": "train: t/images\nval: v/images\nnames: [cat, dog]",
        "same.yml": "train: t\nval: t\nnames: [a]",
    }
    folder = lay(files | {"t/images/a.jpg": None, "v/images/b.jpg": None, "v/labels/b.txt": LINE})
    name = str(folder / "data.yaml")
    assert own_validation(name) == [with_split(name, "val")] == [f"{name}:val"]
    assert read_dataset(f"{name}:val").image_ids == ["b"]
    assert own_validation(str(folder / "same.yml")) == []
    with pytest.raises(UserError, match="no `test` split"):
        read_dataset(f"{name}:test")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 0.5 0.5 0.2", "four numbers"),
        ("2 0.5 0.5 0.2 0.2", "not among the 2"),
        ("1 40 30 20 30", "pixels"),
        ("1 0,5 0,5 0,2 0,2", "other than numbers"),
        ("0 .5 .5 .2 .2 .5 .5 2 .45 .45 2", "keypoints"),
        ("1 nan 0.5 0.2 0.2", "other than numbers"),
        ("0.5 0.5 0.5 0.2 0.2", "whole"),
    ],
)
def test_a_bad_yolo_line_is_named(lay, line, cause):
    with pytest.raises(UserError, match=rf"a\.txt, line 3: .*{cause}"):
        read_dataset(lay({"classes.txt": "cat\ndog", "a.jpg": None, "a.txt": f"{LINE}\n{line}"}))


def test_a_yolo_polygon_is_a_mask(lay):
    dataset = read_dataset(lay({"a.jpg": None, "a.txt": "0 0 0 0.5 0 0.5 0.5 0.4 0.1"}))
    assert (dataset.masks[0], objects(dataset)) == ([[0, 0, 40, 0, 40, 30, 32, 6]], [("0", [0, 0, 40, 30])])


def cvat(shapes):
    return f'<annotations><image id="0" name="a.jpg" width="80" height="60">{shapes}</image></annotations>'


def task(*values, name="/data/upload/3/0a1b2c3d-a.jpg", **annotation):
    results = [
        {"id": n, "from_name": "label", "original_width": 80, "original_height": 60, "value": value}
        for n, value in enumerate(values)
    ]
    return {
        "data": {"image": name},
        "annotations": [{"result": results, **annotation}],
        "predictions": [{"result": results}],
    }


RECTANGLE = {"x": 37.5, "y": 25, "width": 25, "height": 50, "rectanglelabels": ["dog"]}
ROBNDBOX = f"<robndbox><cx>40</cx><cy>30</cy><w>20</w><h>30</h><angle>{np.pi / 6}</angle></robndbox>"


@pytest.mark.parametrize(
    ("name", "content", "origin"),
    [
        ("a.txt", "0 " + " ".join(map(str, (turned() / (80, 60)).ravel())), "center"),
        ("labelTxt/a.txt", "gsd:0.1\n" + " ".join(map(str, turned().ravel())) + " dog 0", "center"),
        ("a.xml", f"<annotation><object><name>dog</name>{ROBNDBOX}</object></annotation>", "center"),
        ("a.xml", cvat('<box label="dog" xtl="30" ytl="15" xbr="50" ybr="45" rotation="30"/>'), "center"),
        ("a.json", [task(RECTANGLE | {"rotation": 30})], (30, 15)),
    ],
)
def test_a_rotated_box_is_kept_beside_its_extent(lay, name, content, origin):
    assert_turned(read_dataset(lay({name: content, "a.jpg": None})), turned(origin))


def test_labelme_shapes(lay):
    def shape(kind, points, group=None):
        return {"label": "dog", "shape_type": kind, "points": points, "group_id": group}

    shapes = [
        shape("rectangle", [[50, 45], [30, 15]]),
        shape("circle", [[20, 20], [23, 24]]),
        shape("point", [[1, 1]]),
        shape("polygon", [[0, 0], [9, 0], [0, 9]], 0),
        shape("polygon", [[20, 0], [29, 0], [20, 9]], 0),
    ]
    dataset = read_dataset(lay({"a.json": {"shapes": shapes, "imagePath": "..\\old.jpg"}, "a.jpg": None}))
    assert objects(dataset) == [OBJECT, ("dog", [15, 15, 10, 10]), ("dog", [0, 0, 29, 9])]
    assert len(dataset.masks[2]) == 2
    assert "a.json, shape 3" in dataset.problems[0]


def test_cvat_masks_run_along_rows(lay):
    mask = '<mask label="dog" rle="1, 3, 2" left="10" top="20" width="3" height="2"/><tag label="day"/>'
    dataset = read_dataset(lay({"annotations.xml": cvat(mask), "images/a.jpg": None}))
    assert np.argwhere(decode_mask(dataset.masks[0], 60, 80)).tolist() == [[20, 11], [20, 12], [21, 10]]
    assert "(tag)" in dataset.problems[0]


def test_label_studio_reads_only_finished_annotations(lay):
    tasks = [
        task(RECTANGLE, {"x": 1, "y": 1, "width": 1, "keypointlabels": ["nose"]}),
        task(RECTANGLE, name="b.jpg", was_cancelled=True),
        task(RECTANGLE, name="c.jpg") | {"annotations": []},
    ]
    dataset = read_dataset(lay({"export.json": tasks, "images/a.jpg": None}) / "export.json")
    assert (objects(dataset), len(dataset.image_ids)) == ([OBJECT], 1)
    assert "(2): /b.jpg, /c.jpg" in str(dataset.problems)
    assert "region 1 of task 1" in str(dataset.problems)


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,80,60,dog,30,15,50,45",
        "\ufeffMy labels\r\n\r\nFile Name;Label;X Min;Y Min;X Max;Y Max\r\na.jpg;dog;30,0;15;50;45\r\n;;;;;",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ndog,30,15,20,30,a.jpg",
        "a.jpg,30,15,50,45,dog",
    ],
)
def test_csv_as_tools_and_spreadsheets_save_it(lay, text):
    assert objects(read_dataset(lay({"boxes.csv": text, "a.jpg": None}))) == [OBJECT]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.csv", "a.jpg,30,15,50,45,dog\na.jpg,30,x,50,45,dog", r"b\.csv, line 2"),
        ("labelTxt/a.txt", "0 0 9 0 9 9 0 9 dog 0\n0 0 9 dog", r"a\.txt, line 2"),
        ("a.json", {"shapes": [{"label": "dog"}], "imagePath": "a.jpg"}, r"a\.json, shape 1: lacks 'points'"),
        ("a.xml", cvat('<box label="dog" xtl="1"/>'), r"shape 1 of a\.jpg: lacks 'ytl'"),
        ("b.csv", "a.jpg,30,15,50,45,dog\nTotal,,,,,", r"b\.csv, line 2.*names no image"),
        ("a.json", {"shapes": [], "imageWidth": float("inf")}, r"a\.json: cannot be read"),
        (
            "a.json",
            {"shapes": [{"label": "a", "points": [[1, 1]], "shape_type": "Box"}]},
            "no shape_type 'Box'",
        ),
        ("a.xml", "<annotations><track/></annotations>", "CVAT for video.*Export"),
        ("a.json", [task({"rle": [1], "brushlabels": ["dog"]})], "brush.*Export as COCO"),
        ("a.json", {"a.jpg1": {"regions": [{"shape_attributes": {}}]}}, "VGG Image Annotator.*COCO"),
        ("a.json", [{"image": "a.jpg", "annotations": [{"coordinates": {}}]}], "CreateML.*COCO"),
    ],
)
def test_a_refusal_names_the_place_or_the_format(lay, name, content, message):
    with pytest.raises(UserError, match=message):
        read_dataset(lay({name: content, "a.jpg": None}))


def test_real_exports_of_the_same_labels_agree(real_data):
    """CVAT saved them in two formats."""
    root = ElementTree.parse(real_data / "exports/cvat_voc/2007_000032.xml")
    expected = sorted(
        [float(each.findtext(tag)) for tag in ("xmin", "ymin", "xmax", "ymax")]
        for each in root.iter("bndbox")
    )
    dataset = read_dataset(real_data / "exports/cvat_native_xml", check_images=False)
    boxes = dataset.boxes[dataset.object_slice(dataset.image_ids.index("2007_000032"))]
    np.testing.assert_allclose(
        sorted(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]).tolist()), expected
    )


@pytest.mark.parametrize(
    ("path", "images", "count"),
    [
        ("ships/data.yaml:val", 249, 299),
        ("parcels/valid", 179, 436),
        ("exports/tf_csv", 3, 5),
        ("exports/labelme_polygons", 3, 23),
        ("exports/rolabelimg", 5, 61),
    ],
)
def test_real_sets_are_read_as_they_lie(real_data, path, images, count):
    dataset = read_dataset(real_data / path)
    assert (len(dataset.image_ids), len(dataset.boxes)) == (images, count)


def test_a_path_that_exists_is_meant_and_a_misspelt_one_is_refused(lay):
    description = "train: [images, ../old/images]\nval: vaild/images\nnames: [cat, dog]"
    folder = lay({"new/data.yaml": description, "new/images/a.jpg": None, "old/images/b.jpg": None})
    assert read_dataset(folder / "new/data.yaml").image_ids == ["a", "b"]
    with pytest.raises(UserError, match="vaild/images, which is not in"):
        read_dataset(folder / "new/data.yaml:val")


def test_capitals_links_and_other_yaml_files_change_nothing(lay):
    others = {"coco.yaml": "train: elsewhere\nnames: [person, bike]", "set/args.yaml": "keep_filenames: true"}
    folder = lay(
        others
        | {"set/Images/a.jpg": None, "set/Labels/a.txt": LINE, "more/b.jpg": None, "classes.txt": "cat\ndog"}
    )
    (folder / "set/Images/more").symlink_to(folder / "more")
    (folder / "more/loop").symlink_to(folder / "set/Images")
    dataset = read_dataset(folder / "set")
    assert (objects(dataset), dataset.image_ids) == ([OBJECT], ["a", "more/b"])
