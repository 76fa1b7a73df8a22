import json
from collections import Counter

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from detectron2.data.datasets import load_coco_json
from tiny import MASK, narrow_config

from giou_rcnn.data import read_dataset
from giou_rcnn.errors import UserError
from giou_rcnn.loading.batches import EvaluationBatches, TrainingBatches
from giou_rcnn.loading.loader import load
from giou_rcnn.loading.mapper import Mapper, usable_objects


@pytest.fixture(scope="module")
def coco(real_data):
    return read_dataset(real_data / "coco_tiny/annotations/instances_train2017.json")


@pytest.mark.parametrize("crop", [False, True])
def test_samples_equal_stocks(coco, real_data, crop):
    cfg = narrow_config(MASK, **{"INPUT.FORMAT": "BGR", "INPUT.CROP.ENABLED": crop})
    records = load_coco_json(str(coco.source), str(real_data / "coco_tiny/train2017"))
    records = {record["image_id"]: record for record in records}
    for index in range(0, 80, 8):
        if not records[coco.image_ids[index]]["annotations"]:
            continue
        np.random.seed(index)
        expected = DatasetMapper(cfg)(records[coco.image_ids[index]])
        np.random.seed(index)
        sample = Mapper.for_training(cfg)[0].from_dataset(coco, index, usable_objects(coco, True))
        ours, theirs = sample["instances"], expected["instances"]
        assert torch.equal(sample["image"], expected["image"])
        assert torch.equal(ours.gt_boxes.tensor, theirs.gt_boxes.tensor)
        assert [coco.category_ids[c] for c in ours.gt_classes] == theirs.gt_classes.tolist()
        assert torch.equal(ours.gt_masks.area(), theirs.gt_masks.area())


def test_an_epoch_holds_every_image_and_mixes_shapes_at_most_once(coco):
    batches = TrainingBatches(narrow_config(**{"SOLVER.IMS_PER_BATCH": 4}), [coco])
    labelled = {coco.image_files[index] for index in coco.image_index}
    epoch = [batches.files(iteration) for iteration in range(-(-len(labelled) // 4))]
    assert {name for batch in epoch for name in batch} == labelled
    is_wide = {
        name: width > height for name, (height, width) in zip(coco.image_files, coco.image_sizes, strict=True)
    }
    assert sum(len({is_wide[name] for name in batch}) > 1 for batch in epoch) <= 1
    assert [batches.files(len(epoch) + i) for i in range(len(epoch))] != epoch


def test_repeat_factors_are_stocks(coco, real_data):
    from detectron2.data.samplers import RepeatFactorTrainingSampler

    settings = {"DATALOADER.SAMPLER_TRAIN": "RepeatFactorTrainingSampler", "DATALOADER.REPEAT_THRESHOLD": 0.2}
    cfg = narrow_config(**settings, **{"DATALOADER.FILTER_EMPTY_ANNOTATIONS": False})
    records = load_coco_json(str(coco.source), str(real_data / "coco_tiny/train2017"))
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(records, 0.2)
    batches = TrainingBatches(cfg, [coco])
    drawn = Counter(name for iteration in range(10_000) for name in batches.files(iteration))
    counts = torch.tensor([drawn[record["file_name"]] for record in records])
    torch.testing.assert_close(counts / counts.sum(), factors / factors.sum(), rtol=0.15, atol=0)


def test_a_batch_depends_on_seed_and_iteration_alone(shapes):
    dataset = read_dataset(shapes / "train.json")

    def pixels(seed, iterations, workers):
        with load(TrainingBatches(narrow_config(SEED=seed), [dataset]), iterations, workers) as batches:
            return [[sample["image"].tolist() for sample in passes[0]] for passes in batches]

    assert pixels(1, range(9), workers=0)[6:] == pixels(1, range(6, 9), workers=2)
    assert pixels(1, range(3), workers=0) != pixels(2, range(3), workers=0)


def test_evaluation_batches_hold_each_image_once_and_need_no_padding(coco):
    batches = EvaluationBatches(narrow_config(), coco, with_targets=False)
    loaded = [batches[number] for number in range(len(batches))]
    assert sorted(sample["image_id"] for batch in loaded for sample in batch) == sorted(coco.image_ids)
    assert all(len({sample["image"].shape for sample in batch}) == 1 for batch in loaded)
    assert len(loaded) < len(coco.image_ids)


def test_a_workers_unreadable_image_is_named_without_a_traceback(shapes, tmp_path):
    labels = json.loads((shapes / "val.json").read_text())
    for image in labels["images"]:
        copy = tmp_path / f"{image['id']}.png"
        copy.write_bytes((shapes / image["file_name"]).read_bytes())
        image["file_name"] = copy.name
    (tmp_path / "val.json").write_text(json.dumps(labels))
    batches = EvaluationBatches(narrow_config(), read_dataset(tmp_path / "val.json"), with_targets=False)
    (tmp_path / "1.png").write_text("damaged since the check")
    with pytest.raises(UserError, match=r"1\.png") as refusal, load(batches, range(2), workers=1) as loaded:
        list(loaded)
    assert "Traceback" not in str(refusal.value)


def test_a_full_dev_shm_is_named_with_its_cure(shapes, monkeypatch):
    def full(storage):
        raise RuntimeError(
            "unable to allocate shared memory(shm) for file </torch_1>: No space left on device (28)"
        )

    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", full)
    batches = TrainingBatches(narrow_config(), [read_dataset(shapes / "train.json")])
    with (
        pytest.raises(UserError, match=r"/dev/shm.*--shm-size"),
        load(batches, range(2), workers=1) as loaded,
    ):
        list(loaded)
