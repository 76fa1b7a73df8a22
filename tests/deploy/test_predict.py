import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from giou_rcnn import Predictor
from giou_rcnn.cli import main
from giou_rcnn.data import read_dataset
from giou_rcnn.data.detections import read_detections
from giou_rcnn.data.masks import Patch, encode_mask
from giou_rcnn.errors import UserError
from giou_rcnn.export.check import probe_image
from giou_rcnn.outputs import locked


def predict(run, *images, output, flags=()):
    return main(["predict", *map(str, [run, *images, "--output", output, *flags])])


def save(path, height=50, width=70):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(probe_image(height, width)).save(path)
    return path


def written(output):
    return json.loads((output / "detections.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def predictor(mask_run):
    return Predictor(mask_run, 0.3, ["TEST.DETECTIONS_PER_IMAGE", 8])


def test_a_path_a_pil_image_and_an_array_give_what_the_model_gives(device, mask_run, tmp_path):
    import torch

    predictor = Predictor(mask_run, 0.3, ["TEST.DETECTIONS_PER_IMAGE", 8, "MODEL.DEVICE", device])
    path = save(tmp_path / "a.png", 128, 160)
    resized = np.array(Image.open(path).resize((80, 64), Image.Resampling.BILINEAR))
    with torch.no_grad():
        sample = {"image": torch.from_numpy(resized).permute(2, 0, 1), "height": 128, "width": 160}
        expected = predictor.model([sample])[0]["instances"].to("cpu")
    assert expected.pred_masks.any()
    for source in (path, str(path), Image.open(path), np.array(Image.open(path))):
        found = predictor(source)
        np.testing.assert_allclose(found.boxes, expected.pred_boxes.tensor, atol=1e-3)
        np.testing.assert_array_equal(found.masks, expected.pred_masks)
        assert found.labels == [predictor.class_names[index] for index in expected.pred_classes]
        assert found.draw().size == (160, 128)


def test_only_equal_shapes_share_a_batch_and_it_changes_nothing(predictor, monkeypatch):
    sizes = [(60, 60), (50, 75), (120, 120), (75, 50), (100, 150), (30, 30), (90, 90)]
    images = [probe_image(*size) for size in sizes]
    alone = [predictor(image) for image in images]
    batches, inference = [], predictor.model.inference

    def recorded(samples, **options):
        batches.append([sample["height"] for sample in samples])
        return inference(samples, **options)

    monkeypatch.setattr(predictor.model, "inference", recorded)
    for single, batched in zip(alone, predictor.many(images, 3), strict=True):
        assert len(single.boxes)
        np.testing.assert_allclose(batched.boxes, single.boxes, atol=1e-3)
        np.testing.assert_allclose(batched.scores, single.scores, atol=1e-5)
    assert batches == [[60, 120, 30], [50, 100], [75], [90]]


def test_in_bf16_other_images_do_not_even_change_the_rounding(predictor):
    reduced = Predictor(predictor.checkpoint, 0, ["GIOU.PRECISION", "bf16"])
    images = [probe_image(size, size) for size in (60, 70, 80, 90)]
    for image, batched in zip(images, reduced.many(images), strict=True):
        assert len(batched.boxes)
        np.testing.assert_array_equal(batched.boxes, reduced(image).boxes)


def test_reading_keeps_a_bounded_distance_ahead(predictor):
    images = iter([probe_image(20, 20)] * 100)
    next(predictor.many(images, 2))
    assert 2 < 100 - len(list(images)) <= 8


def test_the_file_holds_the_predictions_and_reads_as_coco(mask_run, shapes, tmp_path, capsys):
    flags = ["--min-score", 0.3, "--set", "TEST.DETECTIONS_PER_IMAGE", 8]
    assert predict(mask_run, shapes / "val", output=tmp_path, flags=flags) == 0
    assert f"{mask_run / 'model_final.pth'} (after 7 steps)" in capsys.readouterr().out
    coco = COCO(tmp_path / "detections.json")
    assert len(coco.imgs) == 6
    predictor = Predictor(mask_run, 0.3, flags[-2:])
    for image in coco.imgs.values():
        expected, found = predictor(image["file_name"]), coco.imgToAnns[image["id"]]
        assert [coco.cats[one["category_id"]]["name"] for one in found] == expected.labels != []
        corners = [(x, y, x + w, y + h) for x, y, w, h in (one["bbox"] for one in found)]
        np.testing.assert_allclose(corners, expected.boxes, atol=1e-3)
        assert (np.array([coco.annToMask(one) for one in found]) != expected.masks).sum() < 5
        drawn = np.array(Image.open(tmp_path / image["drawing"]), int)
        assert np.abs(drawn - expected.draw()).mean() < np.abs(drawn - expected.image).mean() / 2


def test_a_trained_run_predicts_what_its_evaluation_saved(train, shapes, tmp_path):
    assert train(**{"GIOU.PRECISION": "fp32"}) == 0
    flags = ["--min-score", 0.05, "--no-draw"]
    assert predict(train.output, shapes / "val", output=tmp_path / "out", flags=flags) == 0
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["detections.json"]
    dataset = read_dataset(shapes / "val.json")
    ours, saved = (read_detections(f / "detections.json", dataset) for f in (tmp_path / "out", train.output))
    assert len(ours)
    np.testing.assert_array_equal(ours.class_index, saved.class_index)
    np.testing.assert_allclose(ours.boxes, saved.boxes, atol=1e-3)


def test_unreadable_images_are_named_and_the_rest_go_on(faster_run, tmp_path, capsys):
    photos = tmp_path / "photos"
    whole = save(photos / "whole.jpg")
    (photos / "cut.jpg").write_bytes(whole.read_bytes()[:900])
    (photos / "text.png").write_text("not an image")
    save(photos / "thin.png", 1, 400)
    assert predict(faster_run, photos, output=tmp_path / "out") == 4
    errors, result = capsys.readouterr().err, written(tmp_path / "out")
    bad = [str(photos / name) for name in ("cut.jpg", "text.png", "thin.png")]
    assert all(f"warning: {name}: " in errors for name in bad)
    assert [image["file_name"] for image in result["unreadable"]] == bad
    assert [image["file_name"] for image in result["images"]] == [str(whole)]


def test_equal_names_are_kept_apart(faster_run, tmp_path):
    names = ["a/x.png", "a/x.jpg", "a/x_2.png", "a/sub/x.png", "b/X.png", "b/\udcff.png", "c/x.png"]
    for number, name in enumerate(names):
        save(tmp_path / name, width=60 + number)
    save(tmp_path / "a/.hidden.png")
    sources = [tmp_path / name for name in ("a", "b", "c/x.png", "b/../a/x.png")]
    assert predict(faster_run, *sources, output=tmp_path / "out") == 0
    widths = [Image.open(path).width for path in (tmp_path / "out").rglob("*.jpg")]
    assert sorted(widths) == [60 + number for number in range(len(names))]
    images = written(tmp_path / "out")["images"]
    assert len({image["drawing"].lower() for image in images}) == len(images) == len(names)


def test_no_detections_is_a_result(mask_run, tmp_path):
    assert predict(mask_run, save(tmp_path / "a.png"), output=tmp_path, flags=["--min-score", 1]) == 0
    assert written(tmp_path)["annotations"] == []
    assert (tmp_path / written(tmp_path)["images"][0]["drawing"]).exists()


def test_nothing_is_overwritten(faster_run, tmp_path, capsys):
    run, photos = shutil.copytree(faster_run, tmp_path / "run"), save(tmp_path / "photos/a.jpg").parent
    original = contents(photos)
    assert predict(run, photos, output=photos) == 0
    before = contents(tmp_path)
    assert original.items() <= before.items()
    for output, message in [(photos, "exists"), (run, "training run"), (photos / "a.jpg", "is a file")]:
        assert predict(run, photos, output=output) == 1
        assert message in capsys.readouterr().err
    assert contents(tmp_path) == before
    assert predict(run, photos, output=tmp_path / "again") == 0
    assert len(written(tmp_path / "again")["images"]) == 1  # the earlier drawing is no input


@pytest.mark.parametrize(
    ("image", "flags", "message"),
    [
        ("missing.png", [], "no file or folder"),
        ("empty", [], "no images in"),
        ("a.png", ["--min-score", 50], "from 0 to 1"),
        ("a.png", ["--batch-size", 0], "1 or more"),
        ("a.png", ["--set", "MODEL.DEVICE", "nowhere"], "cannot be used"),
    ],
)
def test_bad_arguments_write_nothing(faster_run, tmp_path, capsys, image, flags, message):
    save(tmp_path / "a.png")
    (tmp_path / "empty").mkdir()
    assert predict(faster_run, tmp_path / image, output=tmp_path / "out", flags=flags) == 1
    assert message in capsys.readouterr().err
    assert not contents(tmp_path / "out")


def test_weights_without_a_config_are_refused(backbone):
    with pytest.raises(UserError, match="no config or classes"):
        Predictor(backbone)


@pytest.mark.parametrize("command", ["predict", "export"])
def test_help_starts_without_torch(command):
    code = "import sys; sys.modules['torch'] = None; from giou_rcnn.cli import main; main()"
    assert b"RUN" in subprocess.check_output([sys.executable, "-c", code, command, "--help"])


def test_an_interrupted_prediction_can_be_repeated(faster_run, shapes, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr("giou_rcnn.predict.outputs._other_sections", interrupt)
        assert predict(faster_run, shapes / "val", output=tmp_path) == 130
    mine = save(tmp_path / "drawn/mine.jpg")
    assert predict(faster_run, shapes / "val/0002.png", output=tmp_path) == 0
    assert sorted((tmp_path / "drawn").iterdir()) == [tmp_path / "drawn/0002.jpg", mine]


def test_a_second_prediction_into_a_busy_folder_is_refused(faster_run, shapes, tmp_path):
    command = [sys.executable, "-m", "giou_rcnn", "predict", faster_run, shapes / "val", "--output", tmp_path]
    with locked(tmp_path):
        result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "Another job" in result.stderr) == (1, True)


def test_whatever_is_passed_over_is_named(faster_run, tmp_path, capsys):
    photos = tmp_path / "photos"
    for name in "a.HEIC", "b.jfif", "c.jpe":
        save(photos / name)
    Image.open(photos / "c.jpe").save(
        photos / "d.gif", save_all=True, append_images=[Image.new("RGB", (70, 50))]
    )
    (photos / "e.doc").touch()
    assert predict(faster_run, photos, output=tmp_path / "out") == 0
    assert "e.doc (not an image)" in capsys.readouterr().err
    result = written(tmp_path / "out")
    assert (len(result["images"]), [each["file_name"][-5:] for each in result["skipped"]]) == (
        5,
        ["e.doc"],
    )


def test_an_8_bit_model_takes_the_range_of_deep_images_from_their_folder(faster_run, tmp_path):
    for depth, white in ("8", 255), ("10", 1023):
        (tmp_path / depth).mkdir()
        for name, most in ("bright.png", 255), ("dark.png", 60):
            grey = (probe_image(50, 70)[..., 0] / 255 * most).round()
            values = (grey * white / 255).round().astype(np.uint8 if white == 255 else np.uint16)
            Image.fromarray(values).save(tmp_path / depth / name)
        assert (
            predict(faster_run, tmp_path / depth, output=tmp_path / f"out{depth}", flags=["--min-score", 0.3])
            == 0
        )
    assert written(tmp_path / "out10")["annotations"] == written(tmp_path / "out8")["annotations"] != []


def test_a_changed_minimum_score_applies(faster_run):
    predictor, image = Predictor(faster_run, 0), probe_image(50, 70)
    scores = predictor(image).scores
    predictor.min_score = float(scores[2:4].mean())
    np.testing.assert_array_equal(predictor(image).scores, scores[:3])


def test_other_kinds_of_input_work_or_are_refused_plainly(predictor, tmp_path):
    import torch

    path = save(tmp_path / "a.png")
    for found in predictor(path.read_bytes()), *predictor.many(str(tmp_path)):
        np.testing.assert_array_equal(found.boxes, predictor(path).boxes)
    for wrong in [path], torch.zeros(3, 50, 70):
        with pytest.raises(UserError, match="An image is a path"):
            predictor(wrong)


@pytest.mark.parametrize("corner", [(0, 0), (2, 0), (3, 4)])
def test_a_patch_is_encoded_as_its_whole_mask(corner):
    (left, top), whole = corner, np.zeros((9, 8), bool)
    for pixels in np.random.default_rng(0).random((20, 9 - top, 5)) < np.linspace(0, 1, 20)[:, None, None]:
        whole[top:, left : left + 5] = pixels
        assert Patch(left, top, pixels).encoded(9, 8) == encode_mask(whole)


def test_predicting_makes_no_mask_of_the_images_size(mask_run, tmp_path, monkeypatch):
    monkeypatch.setattr("giou_rcnn.predict.predictor.Prediction.masks", None)
    monkeypatch.setattr("detectron2.structures.ROIMasks.to_bitmasks", None)
    assert (
        predict(mask_run, save(tmp_path / "a.png"), output=tmp_path / "out", flags=["--min-score", 0.3]) == 0
    )
    assert written(tmp_path / "out")["annotations"][0]["segmentation"]["size"] == [50, 70]


def test_finished_and_edited_drawings_stay(faster_run, shapes, tmp_path):
    assert predict(faster_run, shapes / "val", output=tmp_path) == 0
    (tmp_path / "drawn/0001.jpg").write_text("edited")
    (tmp_path / "detections.json").unlink()
    before = contents(tmp_path / "drawn")
    assert predict(faster_run, shapes / "val/0001.png", output=tmp_path) == 1
    assert predict(faster_run, shapes / "val/0003.png", output=tmp_path, flags=["--no-draw"]) == 0
    assert contents(tmp_path / "drawn") == before
