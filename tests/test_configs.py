import json
import shutil

import pytest
from detectron2 import model_zoo
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances, register_pascal_voc
from tiny import FASTER, narrow, words

import giou_rcnn
from giou_rcnn.cli import main
from giou_rcnn.config.files import load_config
from giou_rcnn.config.overrides import flatten
from giou_rcnn.config.shipped import CONFIGS, config_names
from giou_rcnn.errors import UserError
from giou_rcnn.families import RCNN, YOLO

giou_rcnn.register()

RECIPES = [
    "GIoU/COCO-Detection/faster_rcnn_R_50_FPN_{}_1x.yaml",
    "GIoU/COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_{}_1x.yaml",
    "GIoU/PascalVOC-Detection/faster_rcnn_R_50_FPN_{}.yaml",
]
COCO_GIOU = RECIPES[0].format("giou")


def differences(first, second):
    first, second = flatten(first), flatten(second)
    return {key for key in first if first[key] != second[key]}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("loss", ["iou", "giou"])
def test_siblings_differ_only_in_the_loss(recipe, loss):
    baseline, sibling = load_config(recipe.format("smooth_l1")), load_config(recipe.format(loss))
    assert differences(baseline, sibling) == {RCNN.box_loss.key, RCNN.box_loss.weight_key}
    assert [
        flatten(cfg)[key]
        for cfg in (baseline, sibling)
        for key in (RCNN.box_loss.key, RCNN.box_loss.weight_key)
    ] == [
        "smooth_l1",
        1,
        loss,
        10,
    ]


@pytest.mark.parametrize("data", ["coco_608", "voc_416"])
@pytest.mark.parametrize("loss", ["iou", "giou"])
def test_yolo_siblings_differ_only_in_the_loss(data, loss):
    baseline, sibling = (
        model_zoo.get_config(f"GIoU/YOLOv3/yolov3_{data}_{own}.yaml") for own in ("mse", loss)
    )
    assert differences(baseline, sibling) - {YOLO.box_loss.weight_key} == {YOLO.box_loss.key}
    assert [flatten(cfg)[YOLO.box_loss.key] for cfg in (baseline, sibling)] == ["mse", loss]


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        ("GIoU/Base-RCNN-FPN.yaml", "Base-RCNN-FPN.yaml"),
        (RECIPES[0].format("smooth_l1"), "Detectron1-Comparisons/faster_rcnn_R_50_FPN_noaug_1x.yaml"),
        (RECIPES[1].format("smooth_l1"), "Detectron1-Comparisons/mask_rcnn_R_50_FPN_noaug_1x.yaml"),
    ],
)
def test_baselines_are_stocks_but_for_the_head(ours, stock):
    assert differences(model_zoo.get_config(ours), model_zoo.get_config(stock)) == {
        "MODEL.ROI_HEADS.NAME",
        RCNN.box_loss.weight_key,
    }


def test_the_zoo_serves_files_and_models_with_pretrained_weights():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch import no_grad, rand, testing
    from torchvision.models import resnet50
    from torchvision.models.feature_extraction import create_feature_extractor

    assert model_zoo.get_config_file(COCO_GIOU) == str(CONFIGS / COCO_GIOU.removeprefix("GIoU/"))
    model = model_zoo.get(FASTER, device="cpu").eval()
    assert model.roi_heads.box_predictor.loss_weight == {"loss_box_reg": 10}

    original, detr = (
        resnet50().eval(),
        load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors")),
    )
    original.load_state_dict(
        {name.partition("conv_encoder.model.")[2]: value for name, value in detr.items()}, strict=False
    )
    image = rand(1, 3, 64, 64)
    with no_grad():
        expected = create_feature_extractor(original, ["layer4"])(image)["layer4"]
        testing.assert_close(model.backbone.bottom_up(image)["res5"], expected, rtol=1e-3, atol=1e-3)


def test_hub_weights_bring_their_input_settings_to_any_config():
    stock = model_zoo.get_config("COCO-Detection/faster_rcnn_R_50_C4_1x.yaml")
    stock.merge_from_list(["MODEL.WEIGHTS", "hf://timm/resnet50.a1_in1k"])
    stock.freeze()
    for cfg in (stock, load_config(COCO_GIOU, ["MODEL.WEIGHTS", "hf://timm/resnet50.tv_in1k"])):
        assert (cfg.INPUT.FORMAT, cfg.MODEL.RESNETS.STRIDE_IN_1X1) == ("RGB", False)
        assert pytest.approx([255 * 0.485, 255 * 0.456, 255 * 0.406]) == cfg.MODEL.PIXEL_MEAN
        assert pytest.approx([255 * 0.229, 255 * 0.224, 255 * 0.225]) == cfg.MODEL.PIXEL_STD
    assert model_zoo.get_config(FASTER).INPUT.FORMAT == "RGB"


def test_detectron2s_weights_keep_theirs_on_any_config():
    cfg = load_config(FASTER, ["MODEL.WEIGHTS", "detectron2://ImageNetPretrained/MSRA/R-50.pkl"])
    assert (cfg.INPUT.FORMAT, cfg.MODEL.PIXEL_STD, cfg.MODEL.RESNETS.STRIDE_IN_1X1) == (
        "BGR",
        [1, 1, 1],
        True,
    )


def test_overrides_are_read_as_their_settings_type():
    cfg = load_config(
        COCO_GIOU,
        [
            RCNN.box_loss.weight_key,
            "5",
            "SOLVER.BASE_LR",
            "1",
            "OUTPUT_DIR",
            "2024",
            "MODEL.MASK_ON",
            "true",
        ],
    )
    assert (
        flatten(cfg)[RCNN.box_loss.weight_key],
        cfg.SOLVER.BASE_LR,
        cfg.OUTPUT_DIR,
        cfg.MODEL.MASK_ON,
    ) == (
        5,
        1,
        "2024",
        True,
    )


def test_another_loss_does_not_inherit_a_stored_configs_weight(tmp_path):
    stored = tmp_path / "config.yaml"
    stored.write_text(load_config(COCO_GIOU).dump())
    assert flatten(load_config(stored, [RCNN.box_loss.key, "smooth_l1"]))[RCNN.box_loss.weight_key] == 1


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        (COCO_GIOU, ["SOLVER.BASELR", "1"], "Did you mean SOLVER.BASE_LR"),
        (COCO_GIOU, ["max_iter", "1"], "Did you mean SOLVER.MAX_ITER"),
        (COCO_GIOU, ["SOLVER.MAX_ITER", "many"], "whole number"),
        (COCO_GIOU, ["SOLVER.MAX_ITER"], "pairs"),
        (COCO_GIOU, ["SOLVER.MAX_ITER=3"], "SOLVER.MAX_ITER 3"),
        (COCO_GIOU.replace("_1x", ""), [], COCO_GIOU),
    ],
)
def test_mistakes_are_named_with_their_cure(name, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(name, overrides)


@pytest.fixture(scope="module")
def registered(real_data, tmp_path_factory):
    """Catalog names for the real sets, as stock registers COCO and VOC."""
    voc = shutil.copytree(real_data / "voc2012_100", tmp_path_factory.mktemp("devkit") / "VOC2012")
    for split, coco_split in (("train", "train2017"), ("val", "val2017")):
        labels = real_data / f"coco_tiny/annotations/instances_{coco_split}.json"
        register_coco_instances(f"coco_{split}", {}, str(labels), str(real_data / "coco_tiny" / coco_split))
        register_pascal_voc(f"voc_{split}", str(voc), split, 2012)
    yield
    for name in ("coco_train", "coco_val", "voc_train", "voc_val"):
        DatasetCatalog.remove(name)
        MetadataCatalog.remove(name)


@pytest.mark.parametrize("name", config_names())
def test_every_config_trains_and_evaluates_on_real_data(name, registered, backbone, tmp_path):
    data, classes = ("voc", 20) if "voc" in name.lower() else ("coco", 80)
    settings = narrow(name, backbone) | {
        (YOLO if "yolov3" in name else RCNN).min_score: 0.0,
        "TEST.DETECTIONS_PER_IMAGE": 2,
        "SOLVER.MAX_ITER": 1,
        "DATASETS.TRAIN": (f"{data}_train",) * 2,
        "DATASETS.TEST": (f"{data}_val",),
        "OUTPUT_DIR": tmp_path,
    }
    if "yolov3_R_50" in name:
        del settings["MODEL.DARKNET.STEM_OUT_CHANNELS"], settings["INPUT.FORMAT"], settings["MODEL.PIXEL_STD"]
        settings |= {
            "MODEL.WEIGHTS": "hf://timm/resnet50.tv_in1k",
            "MODEL.BACKBONE.NAME": "build_resnet_backbone",
        }
    assert main(["train", "--config-file", name, *words(settings)]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert 0 <= results["bbox_giou"]["AP"] <= 100
    assert sum(key.startswith("AP-") for key in results["bbox"]) == classes
    assert ("segm" in results) == ("mask_rcnn" in name)
    assert len(json.loads((tmp_path / "detections.json").read_text())) == 2 * (25 if data == "voc" else 80)


def test_stocks_voc_loader_works_once_registered(registered):
    assert len(DatasetCatalog.get("voc_val")) == 25


def test_hub_weights_never_overwrite_a_chosen_input_setting():
    with pytest.raises(UserError, match=r"needs INPUT.FORMAT RGB, not BGR"):
        load_config(FASTER, ["INPUT.FORMAT", "BGR"])
    stock = model_zoo.get_config("COCO-Detection/faster_rcnn_R_50_C4_1x.yaml")
    stock.merge_from_list(["MODEL.WEIGHTS", "hf://timm/resnet50.a1_in1k", "MODEL.PIXEL_STD", [2.0, 2.0, 2.0]])
    with pytest.raises(UserError, match="PIXEL_STD"):
        stock.freeze()


def test_an_unknown_family_is_an_error():
    with pytest.raises(UserError, match="RetinaNet is not supported"):
        load_config(FASTER, ["MODEL.META_ARCHITECTURE", "RetinaNet"])
