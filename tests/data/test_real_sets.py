import json
import subprocess
import sys

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from giou_rcnn.cli import main
from giou_rcnn.data import read_dataset


@pytest.mark.parametrize(
    ("name", "check_images", "mask_format"),
    [
        ("coco_tiny/annotations/instances_train2017.json", True, "polygon"),
        ("coco_tiny/annotations/instances_val2017.json", True, "polygon"),
        ("nuclei/annotations/instances_val.json", True, "bitmask"),
        ("coco_eval/cocoapi_fake100/instances_val2014_100.json", False, "polygon"),
        ("coco_eval/quickstart_frcnn/gt.json", False, None),
        ("exports/roboflow_coco_seg/trimmed.json", True, "polygon"),
        ("exports/cvat_coco_boxes/trimmed.json", True, None),
        ("exports/voc2coco_big_ids/trimmed.json", True, "polygon"),
        ("exports/handmade_coco/toy_example_coco.JSON", False, None),
        ("exports/makesense_coco/gt_cat_dog.json", False, "polygon"),
    ],
)
def test_real_coco_files_read_as_in_pycocotools(real_data, name, check_images, mask_format):
    dataset, reference = read_dataset(real_data / name, check_images=check_images), COCO(real_data / name)
    objects = [each for image in sorted(reference.imgs) for each in reference.imgToAnns[image]]
    assert (dataset.problems, dataset.mask_format) == ([], mask_format)
    assert [dataset.image_ids[i] for i in dataset.image_index] == [each["image_id"] for each in objects]
    assert [dataset.category_ids[i] for i in dataset.class_index] == [each["category_id"] for each in objects]
    assert dataset.boxes.tolist() == [each["bbox"] for each in objects]
    assert dataset.areas.tolist() == [each["area"] for each in objects]
    assert dataset.crowd.tolist() == [each["iscrowd"] for each in objects]
    assert len(dataset.class_names) == len(reference.cats) - ("roboflow" in name)
    for mask, each in zip(dataset.masks, objects, strict=True) if mask_format else ():
        if each["iscrowd"]:
            np.testing.assert_array_equal(coco_mask.decode(mask), reference.annToMask(each))
        else:
            assert mask == each["segmentation"]


def test_absent_areas_come_out_as_coco_states_them(real_data, save):
    path = real_data / "coco_tiny/annotations/instances_val2017.json"
    contents = json.loads(path.read_text())
    for annotation in contents["annotations"]:
        del annotation["area"]
    computed, stated = read_dataset(save(contents), check_images=False), read_dataset(path)
    single = ~stated.crowd  # a crowd's stated area is not its mask's, and no score uses it
    np.testing.assert_allclose(computed.areas[single], stated.areas[single], rtol=1e-6)


def test_voc2007_agrees_with_its_conversion_to_coco(real_data):
    voc = read_dataset(real_data / "voc2007_test/ImageSets/Main/test.txt", check_images=False)
    coco = read_dataset(real_data / "coco_eval/voc07_yolov2/gt.json", check_images=False)
    assert (voc.protocol, voc.class_names, voc.problems) == ("voc07", coco.class_names, [])
    for column in ("image_sizes", "image_index", "class_index", "boxes", "areas"):
        np.testing.assert_array_equal(getattr(voc, column), getattr(coco, column))
    np.testing.assert_array_equal(voc.difficult, coco.crowd)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("bccd/ImageSets/Main/trainval.txt", 0, "(2): object 13 of BloodImage_00338.xml"),
        ("voc2012_100/Annotations", 0, "VOC2012"),
        ("exports/cvat_voc", 0, "objects  5,"),
        ("exports/sahi_coco", 0, "areas recomputed"),
        ("exports/roboflow_voc --labels-only", 0, "sign_oneway_left"),
        ("exports/handmade_coco/coco_dets.json --labels-only", 0, "may be detections"),
        ("exports/makesense_coco", 1, "--images"),
        ("exports/cvat_native_xml", 1, "98 of 100 images"),
        ("exports/labelme_native", 0, "LabelMe"),
        ("bccd", 1, "name one"),
    ],
)
def test_check_reports_or_refuses(real_data, capsys, arguments, status, words):
    name, *options = arguments.split()
    assert main(["check", str(real_data / name), *options]) == status
    assert words in capsys.readouterr()[status]


def test_check_draws_without_importing_torch(coco, save, tmp_path):
    code = "import sys; from giou_rcnn.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "check", save(coco), "--draw", tmp_path / "out"], check=True)
    assert len(list((tmp_path / "out").glob("*.jpg"))) == 2
