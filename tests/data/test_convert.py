import json

import numpy as np
import pytest
import supervision
from PIL import Image
from pycocotools.coco import COCO

from giou_rcnn.cli import main
from giou_rcnn.conversion import WRITABLE
from giou_rcnn.data import read_dataset
from giou_rcnn.data.masks import mask_box
from giou_rcnn.data.rotation import corners_of

NAMES = ["no", "007", "<b>&amp;", "../../up", "Größe", "=1+1"]


def convert(labels, to, output, *more):
    return main(["convert", str(labels), "--to", to, "--output", str(output), *more])


def random_labels(folder, seed, kind="boxes"):
    random, images, annotations = np.random.default_rng(seed), [], []
    folder.mkdir()
    for image in range(5):
        width, height = random.integers(80, 200, 2).tolist()
        Image.new("RGB", (width, height)).save(
            folder / (name := f"a.b {image}.{'png' if image % 2 else 'jpg'}")
        )
        images.append({"id": image, "file_name": name, "width": width, "height": height})
        for _ in range(image):
            box = random.uniform((20, 20, 5, 5), (40, 40, 30, 30))
            own = {"image_id": image, "category_id": int(random.integers(len(NAMES))), "bbox": box.tolist()}
            if kind == "rotated":
                own["attributes"] = {"rotation": random.uniform(0, 360)}
            if kind == "polygons":
                outline = [(box[:2] + random.random((random.integers(3, 9), 2)) * box[2:]).ravel().tolist()]
                own |= {"segmentation": outline, "bbox": mask_box(outline).tolist()}
            annotations.append(own)
    categories = [{"id": index, "name": name} for index, name in enumerate(NAMES)]
    (folder / "labels.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return read_dataset(folder)


def names_of(dataset):
    return [dataset.class_names[index] for index in dataset.class_index]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["boxes", "polygons", "rotated"])
@pytest.mark.parametrize("to", WRITABLE)
def test_written_and_read_again_gives_the_same_objects(tmp_path, capsys, to, kind, seed):
    before = random_labels(tmp_path / "in", seed, kind)
    assert convert(before.source, to, tmp_path / "out") == 0
    after, warnings = read_dataset(tmp_path / "out"), capsys.readouterr().err
    assert names_of(after) == names_of(before)
    for column in "image_sizes", "image_index", "boxes":
        np.testing.assert_allclose(getattr(after, column), getattr(before, column), atol=1e-5)
    if kind == "polygons" and to in ("voc", "dota"):
        assert "masks are left out" in warnings
    elif kind == "polygons":
        for row in range(len(before.boxes)):
            np.testing.assert_allclose(after.masks[row], before.masks[row], atol=1e-5)
    elif kind == "rotated" and to == "labelme":
        assert "rotated boxes become polygons" in warnings
    elif kind == "rotated":
        np.testing.assert_allclose(
            *(np.sort(corners_of(each.rotated_boxes), axis=1) for each in (after, before)), atol=1e-5
        )


@pytest.mark.parametrize(
    ("to", "reader", "paths", "tolerance"),
    [
        ("coco", "from_coco", (".", "labels.json"), 1e-3),
        ("yolo", "from_yolo", ("images", "labels", "data.yaml"), 1e-3),
        ("labelme", "from_labelme", ("images", "images"), 1e-3),
        (
            "voc",
            "from_pascal_voc",
            ("JPEGImages", "Annotations"),
            1.001,
        ),  # it takes 1 from the far corner too
    ],
)
def test_supervision_agrees_with_what_we_write(tmp_path, to, reader, paths, tolerance):
    ours = random_labels(tmp_path / "in", 0)
    assert convert(ours.source, to, tmp_path / "out") == 0
    theirs = getattr(supervision.DetectionDataset, reader)(*(str(tmp_path / "out" / path) for path in paths))
    found = [theirs.annotations[path] for path in sorted(theirs.image_paths)]
    assert [theirs.classes[index] for each in found for index in each.class_id] == names_of(ours)
    corners = np.hstack([ours.boxes[:, :2], ours.boxes[:, :2] + ours.boxes[:, 2:]])
    np.testing.assert_allclose(np.vstack([each.xyxy for each in found]), corners, atol=tolerance)


def test_pycocotools_finds_the_same_masks_after_a_trip_through_labelme(real_data, tmp_path):
    source = real_data / "nuclei/annotations/instances_val.json"
    assert convert(source, "labelme", tmp_path / "a") == convert(tmp_path / "a", "coco", tmp_path / "b") == 0

    def masks(path):
        coco = COCO(path)
        first = min(coco.imgs.values(), key=lambda image: image["file_name"])
        return np.array([coco.annToMask(each) for each in coco.imgToAnns[first["id"]]])

    before, after = masks(source), masks(tmp_path / "b/labels.json")
    assert (before != after).sum() < 0.01 * before.sum()


@pytest.mark.parametrize("to", WRITABLE)
def test_names_cannot_lead_outside_or_collide(coco, save, tmp_path, to):
    coco["images"][0]["file_name"], coco["images"][1]["file_name"] = "../../../x.jpg", "..\\..\\..\\X.png"
    labels, output = save(coco), tmp_path / "deep/er/out"
    before = set(tmp_path.rglob("*.*"))
    assert convert(labels, to, output, "--labels-only") == 0
    written = set(tmp_path.rglob("*.*")) - before
    assert all(path.is_relative_to(output) for path in written)
    assert to == "coco" or {"x", "X_2"} <= {path.stem for path in written}


def test_converting_can_be_repeated_but_overwrites_no_other_file(coco, save, tmp_path):
    labels, output = save(coco), tmp_path / "out"
    assert convert(labels, "yolo", output) == convert(labels, "yolo", output) == 0
    (output / "labels/a.txt").write_text("corrected by hand")
    assert convert(labels, "yolo", output) == convert(labels, "coco", tmp_path) == 1
    assert (output / "labels/a.txt").read_text() == "corrected by hand"
    assert json.loads(labels.read_text()) == coco


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("cat", ["cat", "cat"]),
        ("cat=", ["dog"]),
        ("dog=cat", ["cat"] * 3),
        ("dog=pet, cat=pet", ["pet"] * 3),
        ("dog=cat,cat=dog", ["cat", "dog", "dog"]),
    ],
)
def test_classes_are_kept_dropped_renamed_and_merged(coco, save, tmp_path, choice, names):
    assert convert(save(coco), "coco", tmp_path / "out", "--classes", choice) == 0
    assert names_of(read_dataset(tmp_path / "out")) == names


def test_a_misspelt_class_is_refused_and_rare_ones_are_named(coco, save, capsys):
    assert main(["check", str(save(coco)), "--classes", "cta"]) == 1
    assert "'cta', but the labels have cat, dog" in capsys.readouterr().err
    assert main(["check", str(save(coco))]) == 0
    assert "or 5 images (2): dog, cat" in capsys.readouterr().out


@pytest.mark.parametrize("choice", ["cat", "dog=", "dog=pet,cat=pet"])
def test_detections_follow_the_choice_of_classes(coco, save, tmp_path, choice):
    found = [each | {"score": 0.9} for each in coco["annotations"]]
    arguments = save(coco), save(found, "found.json"), "--classes", choice, "--json", tmp_path / "scores.json"
    assert main(["evaluate", *map(str, arguments)]) == 0
    scores = json.loads((tmp_path / "scores.json").read_text())["bbox"]
    assert scores["AP"] == pytest.approx(100)
    assert "AP-dog" not in scores


def test_one_list_gives_every_split_the_same_class_numbers(coco, save, tmp_path):
    assert convert(save(coco), "yolo", tmp_path / "out", "--classes", "bird\ncat\ndog") == 0
    after = read_dataset(tmp_path / "out")
    assert (after.class_names, after.class_index.tolist()) == (["bird", "cat", "dog"], [2, 1, 1])


def test_an_exif_turn_that_the_labels_ignore_is_not_passed_on(coco, save, pixels, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif)
    assert convert(save(coco), "yolo", tmp_path / "out") == 0
    np.testing.assert_allclose(
        read_dataset(tmp_path / "out").boxes, [each["bbox"] for each in coco["annotations"]]
    )
