import colorsys

import numpy as np
import pytest
from detectron2.data import transforms as T
from tiny import YOLO, narrow_config

from giou_rcnn.data import read_dataset
from giou_rcnn.loading.batches import TrainingBatches
from giou_rcnn.modeling.yolo.augmentation import RandomHSV, training_augmentation


def test_boxes_follow_their_pixels_through_jitter_flip_and_placement():
    image, box = np.zeros((120, 200, 3), np.uint8), np.array([[20.0, 30, 70, 100]])
    image[30:100, 20:70] = 255
    steps = T.AugmentationList(training_augmentation(narrow_config(YOLO, **{"INPUT.YOLO.EXPOSURE": 1}), 96))
    np.random.seed(0)
    moved = []
    for _ in range(100):
        steps(sample := T.AugInput(image, boxes=box))
        assert sample.image.shape == (96, 96, 3)
        rows, columns = np.nonzero(sample.image[..., 0] > 160)
        np.testing.assert_allclose(
            sample.boxes[0], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1.1
        )
        moved.append(sample.boxes[0])
    left, top, right, bottom = np.transpose(moved)
    stretch = (right - left) / (bottom - top) * 70 / 50
    assert 0.7 / 1.3 <= stretch.min() < 0.7 and 1.45 < stretch.max() <= 1.3 / 0.7
    assert 30 < (left < 40).sum() < 70
    assert np.ptp(top) > 20


def test_what_a_crop_cuts_off_is_not_a_target_on_the_grey(shapes):
    plain = {"INPUT.YOLO.HUE": 0, "INPUT.YOLO.SATURATION": 1, "INPUT.YOLO.EXPOSURE": 1}
    cfg = narrow_config(YOLO, **plain, **{"INPUT.CROP.ENABLED": True, "INPUT.CROP.SIZE": [0.3, 0.9]})
    batches = TrainingBatches(cfg, [read_dataset(shapes / "train.json")])
    on_grey = [
        (sample["image"][:, top:bottom, left:right] == 128).all(dim=0).sum()
        for step in range(20)
        for sample in batches[step][0]
        for left, top, right, bottom in sample["instances"].gt_boxes.tensor.round().int().tolist()
    ]
    assert len(on_grey) > 20 and max(on_grey) == 0


def test_colours_move_as_far_as_the_recipe_says():
    colour = np.array([[[150, 75, 80]]], np.uint8)  # a hue next to where the circle closes
    np.random.seed(0)
    changed = [RandomHSV(0.1, 1.5, 1.5).get_transform(colour).apply_image(colour) for _ in range(500)]
    before, *after = (np.array(colorsys.rgb_to_hsv(*pixel[0, 0] / 255)) for pixel in [colour, *changed])
    turns, factors = (np.array(after)[:, 0] - before[0] + 0.5) % 1 - 0.5, np.array(after)[:, 1:] / before[1:]
    assert [turns.min(), turns.max()] == pytest.approx([-0.1, 0.1], abs=0.01)
    assert [*factors.min(0), *factors.max(0)] == pytest.approx([1 / 1.5, 1 / 1.5, 1.5, 1.5], abs=0.03)


def test_a_batch_has_one_size_and_batches_have_all(shapes):
    cfg = narrow_config(YOLO, **{"SOLVER.IMS_PER_BATCH": 4, "GIOU.ACCUMULATION_STEPS": 2})
    batches = TrainingBatches(cfg, [read_dataset(shapes / "train.json")])
    sizes = {frozenset(s["image"].shape for samples in batches[step] for s in samples) for step in range(10)}
    assert sizes == {frozenset({(3, side, side)}) for side in (64, 96)}
