"""Under default settings a run is not falsified, and none of the user's files is lost."""

import shutil

import cv2
import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from tiny import FASTER, MASK, contents, edited, narrow_config, results_of

from giou_rcnn import Predictor, load_config, register
from giou_rcnn.checkpoint.file import read_checkpoint
from giou_rcnn.cli import main
from giou_rcnn.data import read_dataset
from giou_rcnn.data.masks import encode_mask
from giou_rcnn.data.synthetic import generate_shapes
from giou_rcnn.errors import UserError
from giou_rcnn.export.check import probe_image
from giou_rcnn.loading.batches import TrainingBatches
from giou_rcnn.loading.catalog import load_dataset
from giou_rcnn.speed.precision import in_inference_precision


def config_of(train):
    return read_checkpoint(train.output / "model_final.pth").config


def test_a_copy_of_a_training_picture_is_refused_unless_it_is_meant(train, tmp_path, capsys):
    data = shutil.copytree(train.shapes, tmp_path / "data")
    Image.open(data / "train/0005.png").save(data / "val/0002.png", "JPEG", quality=90)
    assert train(val=data / "val.json") == 1
    assert f"val/0002.png ({train.shapes}/train/0005.png)" in capsys.readouterr().err
    assert train() == 0
    again = ["train", "--eval-only", "--val", str(data / "val.json"), "OUTPUT_DIR", str(train.output)]
    assert (main(again), main([*again, "--allow-leaks"])) == (1, 0)


def test_resuming_refuses_swapped_images(train, tmp_path, capsys):
    def swap(content):
        first, second = content["images"][:2]
        first["file_name"], second["file_name"] = second["file_name"], first["file_name"]

    assert train() == 0
    assert train("--resume", train=edited(train.shapes / "train.json", tmp_path / "swapped.json", swap)) == 1
    assert "not those that it began with" in capsys.readouterr().err
    assert train("--resume", train=shutil.copytree(train.shapes, tmp_path / "moved") / "train.json") == 0


def test_a_class_of_crowds_alone_is_refused(train, tmp_path, capsys):
    def crowd_stars(content):
        for own in content["annotations"]:
            own["iscrowd"] = int(own["category_id"] == 3)

    assert train(train=edited(train.shapes / "train.json", tmp_path / "crowds.json", crowd_stars)) == 1
    assert "Every object of star is marked iscrowd" in capsys.readouterr().err


def test_every_train_flag_counts(train):
    other = generate_shapes(train.output.parent / "more", "train", 3, seed=5, size=64)
    assert train("--train", other) == 0
    assert list(config_of(train).DATASETS.TRAIN) == [str(train.shapes / "train.json"), str(other)]


@pytest.mark.parametrize("name", [FASTER, MASK, "GIoU/quick_schedules/yolov3_R_50_giou.yaml"])
def test_images_without_objects_are_trained_on(shapes, tmp_path, name):
    def empty_the_first(content):
        content["annotations"] = [own for own in content["annotations"] if own["image_id"] != 1]
        for own in content["annotations"]:
            own["iscrowd"] = int(own["image_id"] == 11)  # so that image is not known to be empty

    dataset = read_dataset(edited(shapes / "train.json", tmp_path / "labels.json", empty_the_first))
    batches = TrainingBatches(load_config(name, ["SEED", 0]), [dataset])
    assert {file for step in range(6) for file in batches.files(step)} == set(dataset.image_files[:10])


def test_the_schedule_follows_the_length_unless_it_is_named(tmp_path):
    assert load_config(FASTER, ["SOLVER.MAX_ITER", "4500"]).SOLVER.STEPS == (3380, 4140)
    assert load_config(FASTER, ["SOLVER.MAX_ITER", "4500", "SOLVER.STEPS", "(9,)"]).SOLVER.STEPS == (9,)
    (mine := tmp_path / "mine.yaml").write_text(f"_BASE_: {FASTER}\nSOLVER:\n  MAX_ITER: 900\n", "utf-8-sig")
    assert load_config(mine).SOLVER.STEPS == (676, 828)
    mine.write_text(f"_BASE_: {FASTER}\nSOLVER:\n  STEPS: [7]\n")
    assert load_config(mine, ["SOLVER.MAX_ITER", 20]).SOLVER.STEPS == (7,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("INPUT:\n  CROP: {ENABLED: true}\n  CROP: {TYPE: absolute}\n", "CROP twice, on lines 2 and 3"),
        ("_BASE_: other.yaml\n", "its own _BASE_"),
    ],
)
def test_a_faulty_yaml_file_is_refused(tmp_path, text, message):
    (tmp_path / "other.yaml").write_text("_BASE_: ./mine.yaml\n")
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "mine.yaml")


@pytest.mark.parametrize(("keep", "left"), [(2, [3, 5]), (0, []), (-1, [1, 3, 5])])
def test_only_the_latest_periodic_checkpoints_are_kept(train, keep, left):
    named = {} if keep == 2 else {"GIOU.KEEP_CHECKPOINTS": keep}
    assert train(**{"SOLVER.MAX_ITER": 8, "SOLVER.CHECKPOINT_PERIOD": 2, "VIS_PERIOD": 4}, **named) == 0
    assert sorted(int(path.stem[6:]) for path in train.output.glob("model_0*.pth")) == left


def test_a_checkpoint_with_damaged_numbers_is_refused(train):
    assert train() == 0
    content = bytearray((path := train.output / "model_final.pth").read_bytes())
    start = content.index(
        read_checkpoint(path).weights["roi_heads.box_head.fc1.weight"].numpy().tobytes()[:64]
    )
    content[start : start + 64] = bytes(64)
    (damaged := train.output / "damaged.pth").write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        read_checkpoint(damaged)


def test_a_run_touches_none_of_the_users_files(train, capsys):
    for name in "val2017_images/a.png", "val1_extra/a.png", "detections.json":
        (train.output / name).parent.mkdir(parents=True, exist_ok=True)
        (train.output / name).write_text("mine")
    assert train() == 1
    assert "detections.json exists" in capsys.readouterr().err
    (train.output / "detections.json").unlink()
    assert (train(), train("--resume", **{"SOLVER.MAX_ITER": 5})) == (0, 0)
    assert sorted(path.parent.name for path in train.output.glob("*/a.png")) == [
        "val1_extra",
        "val2017_images",
    ]

    predicted = train.output.parent / "predicted"
    assert main(["predict", str(train.output), str(train.shapes / "val"), "--output", str(predicted)]) == 0
    before = contents(predicted)
    assert train("--eval-only", output=predicted, **{"MODEL.WEIGHTS": train.output}) == 0
    assert contents(predicted) == before and results_of(predicted / "eval_1")


def test_the_range_of_16_bit_images_travels_with_the_model(train, tmp_path):
    data = shutil.copytree(train.shapes, tmp_path / "data")
    for path in data.glob("*/*.png"):
        cv2.imwrite(str(path), (cv2.imread(str(path)) * (4095 / 255)).round().astype(np.uint16))
    assert train(train=data / "train.json", val=data / "val.json") == 0
    assert config_of(train).GIOU.PIXEL_RANGE == [0, 4095]
    predictor = Predictor(train.output)
    np.testing.assert_array_equal(
        predictor(data / "val/0001.png").image, Image.open(train.shapes / "val/0001.png")
    )
    assert predictor(np.full((64, 64), 803, np.uint16)).image.max() == 50  # alone, it would pass for 10 bits

    for path in data.glob("val/*.png"):
        cv2.imwrite(str(path), cv2.imread(str(path), cv2.IMREAD_UNCHANGED) * 16)
    again = ["train", "--eval-only", "OUTPUT_DIR", str(train.output)]
    assert (main(again), main([*again, "GIOU.PIXEL_RANGE", "[0.0, 65535.0]"])) == (1, 0)
    assert main(["predict", str(train.output), str(data / "val"), "--output", str(tmp_path / "out")]) == 1


def test_a_registered_set_keeps_detectron2s_order_of_classes(shapes, tmp_path):
    from detectron2.data import DatasetCatalog
    from detectron2.data.datasets import register_coco_instances, register_pascal_voc

    def add_parent(content):
        content["categories"].append({"id": 0, "name": "star", "supercategory": "none"})

    register_coco_instances(
        "with_parent", {}, str(edited(shapes / "val.json", tmp_path / "val.json", add_parent)), str(shapes)
    )
    for folder in "Annotations", "JPEGImages", "ImageSets/Main":
        (tmp_path / folder).mkdir(parents=True)
    box = "<bndbox><xmin>3</xmin><ymin>3</ymin><xmax>30</xmax><ymax>30</ymax></bndbox>"
    size, objects = (
        "<size><width>64</width><height>64</height></size>",
        [f"<object><name>{name}</name>{box}</object>" for name in ("ant", "bee")],
    )
    (tmp_path / "Annotations/a.xml").write_text(f"<annotation>{size}{''.join(objects)}</annotation>")
    shutil.copy(tmp_path / "Annotations/a.xml", tmp_path / "Annotations/b.xml")
    for name in "ab":
        Image.new("RGB", (64, 64)).save(tmp_path / f"JPEGImages/{name}.jpg")
    (tmp_path / "ImageSets/Main/val.txt").write_text("a\nb\n")
    register_pascal_voc("reordered", str(tmp_path), "val", 2012, class_names=("bee", "ant"))
    for name in "with_parent", "reordered":
        ours = load_dataset(name).class_index.tolist()
        assert ours == [
            own["category_id"] for image in DatasetCatalog.get(name) for own in image["annotations"]
        ]


@pytest.mark.parametrize("crop", [False, True])
def test_rle_masks_are_transformed_as_stock_does(shapes, crop):
    from detectron2.data import detection_utils
    from detectron2.data import transforms as T

    from giou_rcnn.loading.mapper import _transformed_rle

    mask = probe_image(90, 130)[..., 0] > 128
    steps = [T.CropTransform(10, 20, 70, 50)] * crop + [
        T.ResizeTransform(*((50, 70) if crop else (90, 130)), 41, 59),
        T.HFlipTransform(59),
    ]
    annotation = {"bbox": [0, 0, 9, 9], "bbox_mode": 0, "segmentation": encode_mask(mask)}
    expected = detection_utils.transform_instance_annotations(dict(annotation), steps, (41, 59))[
        "segmentation"
    ]
    assert (
        _transformed_rle(annotation["segmentation"], T.TransformList(steps), (41, 59)) != expected
    ).mean() < 0.005


def test_scoring_on_a_gpu_does_without_tf32():
    with in_inference_precision(narrow_config()):
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_a_warm_hub_cache_needs_no_lock(monkeypatch):
    from detectron2.utils.file_io import PathManager

    register()
    path = PathManager.get_local_path("hf://timm/resnet50.tv_in1k")
    monkeypatch.setattr("giou_rcnn.plugin.hub.FileLock", None)
    assert PathManager.get_local_path("hf://timm/resnet50.tv_in1k") == path


@pytest.mark.parametrize(("named", "expected"), [(True, (3,)), (False, (6, 8))])
def test_the_schedule_follows_a_run_that_is_made_longer_unless_it_was_named(
    train, monkeypatch, named, expected
):
    if not named:
        monkeypatch.delitem(tiny.NARROW, "SOLVER.STEPS")
    assert train() == 0
    assert main(["train", "--resume", "OUTPUT_DIR", str(train.output), "SOLVER.MAX_ITER", "8"]) == 0
    assert expected == config_of(train).SOLVER.STEPS


def test_a_deleted_runs_claims_end_with_it(train):
    assert train() == 0
    for path in train.output.glob("[!.]*"):
        path.unlink()
    (train.output / "detections.json").write_text("mine")
    assert (train(), (train.output / "detections.json").read_text()) == (1, "mine")
