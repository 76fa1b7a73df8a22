"""The evaluator inside Detectron2."""

import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import print_csv_format
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.structures import Boxes, Instances
from metrics.references import load, random_case, run_pycocotools
from PIL import Image
from pycocotools import mask as rle

from giou_rcnn.data import read_dataset
from giou_rcnn.data.detections import read_detections
from giou_rcnn.engine.evaluator import GIoUEvaluator
from giou_rcnn.errors import UserError
from giou_rcnn.metrics import Detections, evaluate

TRUTH, RESULTS = random_case(3)


def feed(evaluator, dataset, detections, images=None):
    for image in range(len(dataset.image_ids)) if images is None else images:
        rows = np.flatnonzero(detections.image_index == image)
        boxes = torch.tensor(detections.boxes[rows])
        instances = Instances(
            tuple(dataset.image_sizes[image]),
            pred_boxes=Boxes(torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1)),
            scores=torch.tensor(detections.scores[rows]).float(),
            pred_classes=torch.tensor(detections.class_index[rows]),
        )
        if detections.masks is not None:
            masks = rle.decode([detections.masks[row] for row in rows])
            instances.pred_masks = torch.tensor(masks).permute(2, 0, 1).bool()
        evaluator.process([{"image_id": dataset.image_ids[image]}], [{"instances": instances}])
    return evaluator.evaluate()


def test_results_agree_with_pycocotools_and_suit_stock_hooks(tmp_path):
    dataset, detections = load(tmp_path, TRUTH, RESULTS)
    results = feed(GIoUEvaluator(dataset), dataset, detections)
    for table in ("bbox", "bbox_giou", "bbox_giou_paper"):
        assert results[table]["AP"] == pytest.approx(100 * run_pycocotools(TRUTH, RESULTS, table).stats[0])
    print_csv_format(results)
    assert {type(value) for value in flatten_results_dict(results).values()} == {float}


def test_a_registered_name(tmp_path):
    box = {"bbox": [10, 10, 50, 50], "bbox_mode": 0, "category_id": 0}
    record = {"image_id": 5, "file_name": str(tmp_path / "a.png"), "height": 64, "width": 64}
    Image.new("RGB", (64, 64)).save(record["file_name"])
    DatasetCatalog.register("one_box", lambda: [{**record, "annotations": [box]}])
    MetadataCatalog.get("one_box").thing_classes = ["cat"]
    try:
        evaluator = GIoUEvaluator("one_box")
    finally:
        DatasetCatalog.remove("one_box")
        MetadataCatalog.remove("one_box")
    boxes = Boxes(torch.tensor([box["bbox"]]))
    instances = Instances((64, 64), pred_boxes=boxes, scores=torch.ones(1), pred_classes=torch.tensor([0]))
    evaluator.process([record], [{"instances": instances}])
    assert evaluator.evaluate()["bbox_giou"]["AP-cat"] == 100
    evaluator.reset()
    assert evaluator.evaluate()["bbox_giou"]["AP-cat"] == 0


def test_saved_voc_detections_score_the_same_though_the_model_has_more_classes(real_data, tmp_path):
    original = read_dataset(real_data / "bccd/ImageSets/Main/test.txt", check_images=False)
    dataset = original.with_classes(["unicorn", *reversed(original.class_names)])
    random = np.random.default_rng(0)
    count = len(dataset.boxes)
    classes = np.where(random.random(count) < 0.1, 0, dataset.class_index)
    scores = 0.5 + random.random(count) / 1e4  # would all tie if rounded
    boxes = dataset.boxes + random.uniform(0, 6, (count, 4))
    results = feed(
        GIoUEvaluator(dataset, tmp_path), dataset, Detections(dataset.image_index, classes, scores, boxes)
    )
    assert 20 < results["bbox"]["AP"] < 90
    for saved in ("detections.json", "comp4"):
        again = evaluate(original, read_detections(tmp_path / saved, original))
        again.pop("left_out", None)  # the detections of the class that these labels lack
        for table, numbers in again.items():
            assert numbers == pytest.approx({name: results[table][name] for name in numbers}, abs=1e-9)


def test_perfect_masks_of_crowded_nuclei_score_100(real_data, tmp_path):
    dataset = read_dataset(real_data / "nuclei/annotations/instances_train.json", check_images=False)
    image = int(np.bincount(dataset.image_index).argmax())
    rows = dataset.object_slice(image)
    columns = ("image_index", "class_index", "boxes", "areas", "crowd", "difficult", "masks")
    dataset = replace(dataset, **{name: getattr(dataset, name)[rows] for name in columns})
    scores = np.ones(len(dataset.boxes))
    perfect = Detections(dataset.image_index, dataset.class_index, scores, dataset.boxes, dataset.masks)
    results = feed(GIoUEvaluator(dataset, tmp_path), dataset, perfect, [image])
    assert len(perfect) > 100
    assert results["segm"]["AP"] == results["bbox_giou"]["AP"] == 100
    np.testing.assert_equal(
        evaluate(dataset, read_detections(tmp_path / "detections.json", dataset)), results
    )


def test_an_unlabelled_set_gets_only_the_submission(tmp_path):
    dataset, detections = load(tmp_path, {**TRUTH, "annotations": []}, RESULTS)
    assert feed(GIoUEvaluator(dataset, tmp_path / "out"), dataset, detections) == {}
    saved = json.loads((tmp_path / "out/detections.json").read_text())

    def rows(results):
        return sorted((r["image_id"], r["category_id"], r["bbox"], round(r["score"], 5)) for r in results)

    assert rows(saved) == rows(RESULTS)
    assert set(saved[0]) == {"image_id", "category_id", "bbox", "score"}


def test_a_class_beyond_the_data_sets_is_refused(tmp_path):
    dataset, detections = load(tmp_path, TRUTH, RESULTS)
    with pytest.raises(UserError, match="class outside"):
        feed(
            GIoUEvaluator(dataset, tmp_path),
            dataset,
            replace(detections, class_index=detections.class_index + 3),
        )


WORKER = """
import pickle, sys, torch
from pathlib import Path
from metrics.test_evaluator import GIoUEvaluator, feed
rank, folder = int(sys.argv[1]), Path(sys.argv[2])
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
dataset, detections = pickle.loads((folder / "case").read_bytes())
images = {0, *range(rank, len(dataset.image_ids), 2)}  # both see image 0
results = feed(GIoUEvaluator(dataset), dataset, detections, images)
(folder / f"results{rank}").write_bytes(pickle.dumps(results))
"""


def test_two_processes_score_as_one(tmp_path):
    dataset, detections = load(tmp_path, TRUTH, RESULTS)
    (tmp_path / "case").write_bytes(pickle.dumps((dataset, detections)))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    commands = [[sys.executable, "-c", WORKER, str(rank), tmp_path] for rank in range(2)]
    workers = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [worker.wait(timeout=200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    main, other = (pickle.loads((tmp_path / f"results{rank}").read_bytes()) for rank in range(2))
    np.testing.assert_equal(main, feed(GIoUEvaluator(dataset), dataset, detections))
    assert other == {}
