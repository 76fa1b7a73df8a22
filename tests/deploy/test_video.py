"""Videos and multi-page files, and the table of detections."""

import csv
import json
import tracemalloc

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from giou_rcnn import Predictor
from giou_rcnn.cli import main
from giou_rcnn.data import read_dataset
from giou_rcnn.data.images import read_pages
from giou_rcnn.data.split import choose_held_out
from giou_rcnn.export.check import probe_image
from giou_rcnn.predict.video import read_frames

FEW = ["--min-score", 0.3, "--set", "TEST.DETECTIONS_PER_IMAGE", 3]


def frames(count, height=51, width=70):
    return [np.roll(probe_image(height, width), 5 * number, axis=1) for number in range(count)]


def film(path, pictures, codec="png", turn=0):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=10)
        stream.codec_context.height, stream.codec_context.width, _ = pictures[0].shape
        stream.codec_context.pix_fmt = "rgb24" if codec == "png" else "yuv420p"
        if turn:
            stream.set_display_rotation(turn)
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture
def predict(faster_run, tmp_path):
    def predict(*words, output="out", run=faster_run, status=0):
        assert main(["predict", *map(str, [run, *words, *FEW, "--output", tmp_path / output])]) == status
        return json.loads((tmp_path / output / "detections.json").read_text())

    return predict


def assert_as_singly(result, pictures, run):
    predictor = Predictor(run, 0.3, FEW[3:])
    assert [image["frame"] for image in result["images"]] == list(range(len(pictures)))
    expected = np.concatenate([predictor(picture).scores for picture in pictures])
    assert len(set(expected)) > len(pictures)
    np.testing.assert_allclose([each["score"] for each in result["annotations"]], expected, atol=1e-3)


def test_frames_get_the_detections_of_single_images_and_a_drawn_video(predict, faster_run, tmp_path):
    result = predict(film(tmp_path / "clip.mov", frames(11)))
    assert_as_singly(result, frames(11), faster_run)
    assert [image["time"] for image in result["images"]] == pytest.approx(np.arange(11) / 10)
    drawn = cv2.VideoCapture(str(tmp_path / "out/drawn/clip.mp4"))
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), round(drawn.get(cv2.CAP_PROP_FPS))) == (11, 10)
    expected = np.asarray(Predictor(faster_run, 0.3, FEW[3:])(frames(1)[0]).draw().resize((70, 52)), float)
    assert np.abs(drawn.read()[1][..., ::-1] - expected).mean() < 12


@pytest.mark.parametrize("turn", [90, -90, 180])
def test_a_phones_video_is_turned_as_opencv_turns_it(tmp_path, turn):
    path = film(tmp_path / "phone.mov", frames(2), turn=turn)
    np.testing.assert_array_equal(
        next(read_frames(path))[1], cv2.VideoCapture(str(path)).read()[1][..., ::-1]
    )


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4"), ("a.webm", "libvpx")]
)
def test_usual_containers_give_every_frame(tmp_path, name, codec):
    times = [seconds for seconds, _ in read_frames(film(tmp_path / name, frames(12, 48, 64), codec))]
    assert times == pytest.approx(np.arange(12) / 10)


def test_bad_videos_are_named_and_the_rest_is_kept(predict, tmp_path):
    (folder := tmp_path / "in").mkdir()
    whole = film(tmp_path / "whole.mkv", frames(30, 48, 64), "ffv1").read_bytes()
    (folder / "a.mkv").write_bytes(whole[: len(whole) // 2])
    (folder / "b.mp4").write_text("ffconcat version 1.0\nfile a.mkv\n")
    Image.fromarray(frames(1)[0]).save(folder / "c.png")
    (folder / "d.mp4").touch()
    result = predict(folder, status=4)
    assert [each["file_name"][-5:] for each in result["unreadable"]] == ["a.mkv", "b.mp4", "d.mp4"]
    assert "cut short" in result["unreadable"][0]["error"]
    assert 10 < len(result["images"]) < 20 and result["images"][-1]["file_name"].endswith("c.png")


def test_a_long_video_takes_the_memory_of_a_short_one(predict, tmp_path):
    peaks = []
    for count in 2, 20, 80:
        path = film(tmp_path / f"{count}.avi", frames(count, 240, 320), "mpeg4")
        tracemalloc.start()
        predict(path, output=str(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 15 * 240 * 320 * 3


def test_pages_are_frames_and_become_labels(predict, faster_run, tmp_path):
    first, *rest = map(Image.fromarray, frames(3))
    first.save(tmp_path / "stack.tif", save_all=True, append_images=rest)
    result = predict(tmp_path / "stack.tif", "--format", "yolo")
    assert_as_singly(result, frames(3), faster_run)
    assert len(list((tmp_path / "out/drawn").iterdir())) == 3
    labels = read_dataset(tmp_path / "out/yolo")
    assert (len(labels.image_files), len(labels.boxes)) == (3, len(result["annotations"]))


def test_each_page_of_16_bit_colour_is_its_own(tmp_path):
    pages = [picture.astype(np.uint16) * 9 for picture in frames(3)]
    cv2.imwritemulti(str(tmp_path / "deep.tif"), [page[..., ::-1] for page in pages])
    np.testing.assert_array_equal(list(read_pages(tmp_path / "deep.tif")), pages)


def test_the_table_has_a_row_for_each_detection_and_no_formula(predict, save_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    film(tmp_path / "=clip.mov", frames(2))
    run = save_model(**{"GIOU.CLASS_NAMES": ["=1+1", "@a,é", "-b"]})
    annotations = predict("=clip.mov", "--format", "csv", run=run)["annotations"]
    with (tmp_path / "out/detections.csv").open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert rows
    for row, each in zip(rows, annotations, strict=True):
        assert (row["file_name"], row["class"]) == ("'=clip.mov", "'" + each["category_name"])
        assert int(row["frame"]) == each["image_id"] - 1
        assert float(row["xmax"]) == pytest.approx(each["bbox"][0] + each["bbox"][2], abs=0.01)


def test_deep_pages_keep_their_values_as_labelled_images(predict, tmp_path):
    pages = [picture[..., 0].astype(np.uint16) * 9 for picture in frames(3)]
    cv2.imwritemulti(str(tmp_path / "deep.tif"), pages)
    predict(tmp_path / "deep.tif", "--format", "coco", "--frame-step", 2)
    saved = [np.asarray(Image.open(file)) for file in read_dataset(tmp_path / "out/coco").image_files]
    np.testing.assert_array_equal(saved, pages[::2])


def test_the_frames_of_one_video_stay_on_one_side_of_a_split(predict, tmp_path):
    random = np.random.default_rng(0)
    clips = [
        film(tmp_path / f"{name}.mov", random.integers(0, 256, (4, 48, 64, 3), np.uint8)) for name in "abcde"
    ]
    predict(*clips, "--format", "coco")
    labels = read_dataset(tmp_path / "out/coco")
    held_out = choose_held_out(labels, 0.2, list(map(str, random.permutation(20))), [None] * 20)
    assert set(held_out.reshape(5, 4).sum(axis=1).tolist()) == {0, 4}
