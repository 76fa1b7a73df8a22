import datetime

import pytest
import torch
from detectron2.structures import BitMasks, PolygonMasks
from pycocotools import mask as coco_mask
from tiny import MASK, NARROW, edited

from giou_rcnn import Predictor
from giou_rcnn.checkpoint.file import read_checkpoint
from giou_rcnn.cli import main
from giou_rcnn.data import read_dataset
from giou_rcnn.engine import distributed
from giou_rcnn.loading.mapper import Mapper, usable_objects
from giou_rcnn.modeling.extension import has_extension


@pytest.fixture
def without_gpu(monkeypatch):
    """And with no device named."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delitem(NARROW, "MODEL.DEVICE")


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        (["--num-gpus", 8], {}, "--num-gpus 8 asks for GPUs"),
        (["--num-gpus", 1], {}, "--num-gpus 1 asks for GPUs"),
        ([], {"GIOU_RCNN_EXPECT_GPU": "1"}, "--gpus all"),
        ([], {"LOCAL_WORLD_SIZE": "2"}, "torchrun"),
    ],
)
def test_gpus_that_are_not_there_are_refused(
    without_gpu, train, monkeypatch, capsys, flags, environment, message
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert train(*flags) == 1
    assert message in (printed := capsys.readouterr().err) and "MODEL.DEVICE cpu" in printed
    assert not train.output.exists()


def test_the_cpu_serves_if_it_is_named_or_no_gpu_is_asked_for(without_gpu, train, tmp_path, monkeypatch):
    assert train() == 0
    monkeypatch.setenv("GIOU_RCNN_EXPECT_GPU", "1")
    # A stored config says where the run was, not where the user wants it now.
    assert (
        main(
            [
                "train",
                "--resume",
                "--config-file",
                str(train.output / "config.yaml"),
                "OUTPUT_DIR",
                str(train.output),
            ]
        )
        == 1
    )
    assert train("--resume", "--num-gpus", 1, **{"MODEL.DEVICE": "cpu"}) == 0


def test_only_our_own_commands_on_a_cpu_change_the_allocator(device, train, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("giou_rcnn.speed.tune_process", lambda: calls.append(1))
    assert train(**{"SOLVER.MAX_ITER": 1, "DATASETS.TEST": ()}) == 0
    assert len(calls) == (device == "cpu")
    Predictor(train.output, overrides=["MODEL.DEVICE", device])
    assert len(calls) == (device == "cpu")


def test_processes_wait_long_for_the_main_one_in_a_group_made_at_the_start(tmp_path, monkeypatch):
    groups, new_group = [], torch.distributed.new_group
    monkeypatch.setattr(
        torch.distributed, "new_group", lambda *a, **k: groups.append(k) or new_group(*a, **k)
    )
    monkeypatch.setattr(distributed.comm, "_LOCAL_PROCESS_GROUP", None)
    at_start = []
    cluster = distributed.Cluster(url=f"file://{tmp_path}/store")
    distributed._run_in_group(lambda: at_start.extend(groups), "cpu", cluster, 0)
    distributed.comm._get_global_gloo_group.cache_clear()
    assert any(g.get("backend") == "gloo" and g["timeout"] > datetime.timedelta(hours=6) for g in at_start)


def test_one_rle_mask_makes_bitmasks_for_its_own_image_alone(train, tmp_path):
    def encode_first(content):
        first = content["annotations"][0]
        rle = coco_mask.merge(coco_mask.frPyObjects(first["segmentation"], 64, 64))
        first["segmentation"] = rle | {"counts": rle["counts"].decode()}

    labels = {
        name: edited(train.shapes / f"{name}.json", tmp_path / f"{name}.json", encode_first)
        for name in ("train", "val")
    }
    assert train(config=MASK, **labels, **{"SOLVER.MAX_ITER": 6, "TEST.EVAL_PERIOD": 6}) == 0
    cfg = read_checkpoint(train.output / "model_final.pth").config
    dataset, [mapper] = read_dataset(labels["train"]), Mapper.for_training(cfg)
    samples = [mapper.from_dataset(dataset, index, usable_objects(dataset, True)) for index in range(3)]
    assert [type(sample["instances"].gt_masks) for sample in samples] == [
        BitMasks,
        PolygonMasks,
        PolygonMasks,
    ]


@pytest.mark.skipif(has_extension(), reason="this Detectron2 is compiled")
def test_a_setting_that_needs_the_extension_is_refused_before_the_first_step(train, capsys):
    assert train(**{"MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False, False, False, True]}) == 1
    assert "compiled extension" in capsys.readouterr().err
    assert not train.output.exists()
