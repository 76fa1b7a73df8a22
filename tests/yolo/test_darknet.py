import os
import shutil

import numpy as np
import pytest
import torch
from detectron2 import model_zoo
from tiny import words
from yolo.darknet_files import backbone_layers, write_cfg, write_weights, yolov3_layers

from giou_rcnn import load_config
from giou_rcnn.checkpoint.file import read_checkpoint
from giou_rcnn.checkpoint.weights import make_model
from giou_rcnn.errors import UserError
from giou_rcnn.export.check import probe_image

CONFIG = "GIoU/YOLOv3/yolov3_coco_608_giou.yaml"
SIDE = 96


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("darknet")
    yield write_weights(folder / "yolov3.weights", yolov3_layers(80))
    shutil.rmtree(folder)


def loaded(weights, fine_tune=False, **settings):
    cfg = load_config(CONFIG, words({"MODEL.DEVICE": "cpu"} | settings))
    return make_model(cfg, read_checkpoint(weights), fine_tune=fine_tune).eval()


@pytest.mark.parametrize("accelerated", [False, True])
def test_detections_are_those_of_opencvs_darknet_importer(weights, tmp_path, accelerated):
    cv2 = pytest.importorskip("cv2", reason="`make test` installs OpenCV")
    image = probe_image(64, SIDE)
    square = np.full((SIDE, SIDE, 3), 0.5, np.float32)
    square[16:80] = image / 255
    network = cv2.dnn.readNetFromDarknet(
        str(write_cfg(tmp_path / "v3.cfg", yolov3_layers(80), SIDE)), str(weights)
    )
    network.setInput(square.transpose(2, 0, 1)[None])
    rows = np.concatenate(network.forward(network.getUnconnectedOutLayersNames()))
    corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2]) * SIDE
    corners = (corners - [0, 16, 0, 16]).clip(0, [SIDE, 64, SIDE, 64])
    visible = (corners[:, 2:] > corners[:, :2]).all(axis=1)
    corners, scores = corners[visible], rows[visible, 5:]

    # With nothing suppressed or cut, every anchor of every scale is compared under every class.
    everything = {
        "MODEL.YOLO.NMS_THRESH_TEST": 1,
        "MODEL.YOLO.SCORE_THRESH_TEST": 0,
        "TEST.DETECTIONS_PER_IMAGE": 10**5,
    }
    model = loaded(weights, **everything, **{"GIOU.ACCELERATE": accelerated})
    with torch.no_grad():
        found = model([{"image": torch.from_numpy(image).permute(2, 0, 1)}])[0]["instances"]
    assert len(found) == scores.size
    assert scores.std() > 0.05
    for label in range(80):
        own = found[found.pred_classes == label]
        ours = torch.cat([own.pred_boxes.tensor, 100 * own.scores[:, None]], dim=1)
        theirs = torch.from_numpy(np.hstack([corners, 100 * scores[:, label, None]])).float()
        gaps = torch.cdist(ours, theirs, p=torch.inf)
        assert max(gaps.amin(0).max(), gaps.amin(1).max()) < 0.05


def test_the_files_have_the_published_lengths_and_share_a_backbone(weights, tmp_path, monkeypatch):
    backbone = write_weights(tmp_path / "darknet53.conv.74", backbone_layers())
    assert (backbone.stat().st_size, weights.stat().st_size) == (162_482_580, 248_007_048)
    monkeypatch.chdir(tmp_path)
    expected = loaded(weights).backbone.state_dict()
    torch.testing.assert_close(model_zoo.get(CONFIG, device="cpu").backbone.state_dict(), expected)
    with pytest.raises(UserError, match="no weights for head"):
        loaded(backbone)

    write_weights(backbone, backbone_layers(), version=(0, 1, 0))
    torch.testing.assert_close(loaded(backbone, fine_tune=True).backbone.state_dict(), expected)
    backbone.unlink()


def test_other_classes_need_fine_tuning_which_replaces_the_last_layers(weights, caplog):
    with pytest.raises(UserError, match="the number of classes differs"):
        loaded(weights, **{"MODEL.YOLO.NUM_CLASSES": 3})
    with caplog.at_level("INFO", "giou_rcnn"):
        loaded(weights, fine_tune=True, **{"MODEL.YOLO.NUM_CLASSES": 3})
    assert "Starting afresh: head.anchor_outputs\n" in caplog.text


def test_a_file_of_the_wrong_length_is_refused(weights, tmp_path):
    path, whole = shutil.copy(weights, tmp_path / "cut.weights"), weights.stat().st_size
    one_class_fewer = whole - 21_540
    for length in whole + 4, whole - 1, whole - 4, one_class_fewer, 162_482_584, 35_434_956, 5, 0:
        os.truncate(path, length)
        with pytest.raises(UserError, match="cut short, or is of another network"):
            read_checkpoint(path)
