"""Tiles, and the joining of what they hold."""

import json
from functools import partial

import numpy as np
import pytest
from PIL import Image

from giou_rcnn import Predictor
from giou_rcnn.cli import main
from giou_rcnn.data.masks import Patch
from giou_rcnn.data.rotation import as_rotated, extents_of
from giou_rcnn.export.check import probe_image
from giou_rcnn.metrics.arrays import corners_to_boxes
from giou_rcnn.predict.prediction import Prediction
from giou_rcnn.predict.tiles import Tiling, stitched


def seen_in(window, objects, rotated):
    """What a perfect detector finds in a tile: the visible part of each rectangle."""
    parts = objects.reshape(-1, 2, 2).clip(window[:2], window[2:]) - window[:2]
    parts = parts[(parts[:, 1] > parts[:, 0]).all(axis=1)].reshape(-1, 4)
    makers = [partial(Patch, x1, y1, np.ones((y2 - y1, x2 - x1), bool)) for x1, y1, x2, y2 in parts.tolist()]
    columns = parts.astype(np.float32), np.full(len(parts), 0.9, np.float32), np.zeros(len(parts), int)
    shapes = (None, as_rotated(corners_to_boxes(parts)).astype(np.float32)) if rotated else (makers, None)
    return Prediction(None, *columns, ["thing"] * len(parts), *shapes)


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("largest", [20, 90, 260])
def test_objects_of_any_size_come_out_whole_and_once(largest, rotated):
    random, pitch = np.random.default_rng(largest), largest + 2
    starts = np.stack(np.meshgrid(*[np.arange(3, 600 - pitch, pitch)] * 2), 2).reshape(-1, 2)
    objects = np.c_[starts, starts + random.integers(largest // 2, largest, starts.shape)]
    image, windows = np.zeros((600, 640, 3), np.uint8), Tiling(100, 120).windows(600, 640)
    found = stitched(image, windows, [seen_in(window, objects, rotated) for window in windows.reshape(-1, 4)])
    assert sorted(found.boxes.round().tolist()) == sorted(objects.tolist())
    for box, (left, top, pixels) in zip(found.boxes, found.patches(), strict=not rotated):
        assert pixels.all() and [left, top, left + pixels.shape[1], top + pixels.shape[0]] == box.tolist()


@pytest.mark.parametrize("size", [(100, 100), (101, 40), (999, 181)])
def test_tiles_cover_the_image_with_the_overlap_asked_for(size):
    windows = Tiling(100, 100, 0.3).windows(*size)
    assert windows[0, 0, :2].tolist() == [0, 0] and windows[-1, -1, 2:].tolist() == list(size[::-1])
    assert (windows[:-1, 0, 3] - windows[1:, 0, 1] >= 30).all() and (
        windows[0, :-1, 2] - windows[0, 1:, 0] >= 30
    ).all()


def test_an_image_of_one_tile_gives_what_it_gives_whole(mask_run):
    whole, tiled = (Predictor(mask_run, 0.3, tile=tile)(probe_image(60, 64)) for tile in (False, 64))
    assert len(whole)
    np.testing.assert_array_equal(tiled.boxes, whole.boxes)
    np.testing.assert_array_equal(tiled.masks, whole.masks)


def test_a_large_image_gets_a_note_or_tiles_of_the_training_size(train, tmp_path, capsys):
    assert train() == 0
    Image.fromarray(probe_image(200, 260)).save(image := tmp_path / "large.png")

    def predict(name, *flags):
        return main(["predict", *map(str, [train.output, image, "--output", tmp_path / name, *flags])])

    assert predict("whole") == 0
    assert "add --tile" in capsys.readouterr().err
    assert predict("tiled", "--tile", "--min-score", 0.05) == 0
    out, err = capsys.readouterr()
    assert "tiles of 64x64" in out and "--tile" not in err
    assert len(json.loads((tmp_path / "tiled/detections.json").read_text())["annotations"]) > 100
    assert predict("bad", "--tile-size", 0) == predict("bad", "--tile-overlap", 1) == 1


def test_parallel_boxes_from_two_tiles_stay_two():
    def found(*box):
        x, y, width, height = extents_of(np.array([box], float))[0]
        columns = np.float32([[x, y, x + width, y + height]]), np.float32([0.9]), np.zeros(1, int)
        return Prediction(None, *columns, ["ship"], None, np.float32([box]))

    windows = Tiling(400, 400, 0.3).windows(400, 640)
    assert len(stitched(None, windows, [found(317, 197, 70, 6, 45), found(83, 203, 70, 6, 45)])) == 2
    assert len(stitched(None, windows, [found(317, 197, 70, 6, 45), found(78, 197, 70, 6, 45)])) == 1
