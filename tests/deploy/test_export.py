import re
import subprocess
import sys
import types

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from tiny import MASK, ROOT, ROTATED

from giou_rcnn import Predictor
from giou_rcnn.cli import main
from giou_rcnn.errors import UserError
from giou_rcnn.export import Exporter, onnx_file
from giou_rcnn.export.check import Disagreement, check, probe_image
from giou_rcnn.export.graph import Detector, keeping_scores_above
from giou_rcnn.export.resize import resize_shortest_edge


@pytest.fixture(scope="module")
def exporter(mask_run):
    return Exporter(mask_run)


@pytest.fixture(scope="module")
def exported(mask_run, tmp_path_factory):
    """The file, and the finished command, whose output a fresh process shows in full."""
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    command = ["-m", "giou_rcnn", "export", mask_run, "--format", "onnx", "--output", path]
    return path, subprocess.run([sys.executable, *command], capture_output=True, text=True)


def test_a_healthy_export_says_three_lines_and_no_warning(exported):
    _, command = exported
    assert (command.returncode, command.stderr) == (0, "")
    assert [line.split()[0] for line in command.stdout.splitlines()] == ["Model:", "Checked", "Wrote"]


def test_the_documented_example_runs_without_this_project_or_detectron2(exported, exporter):
    path, _ = exported
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/predict-and-export.md").read_text(), re.DOTALL)
    (example,) = [block for block in blocks if f'"{path.name}"' in block]
    absent = ["giou_rcnn", "detectron2", "fvcore", "torch", "onnx"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n{example}"
    Image.fromarray(probe_image(301, 203)).save(path.with_name("photo.jpg"))
    done = subprocess.run([sys.executable, "-c", code], cwd=path.parent, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")

    expected = exporter.live(path.with_name("photo.jpg"))
    rows = [line.split() for line in done.stdout.splitlines()]
    assert [row[0] for row in rows] == expected.labels != []
    numbers = np.array([row[1:] for row in rows], float)
    np.testing.assert_allclose(numbers, np.c_[expected.scores, expected.boxes], atol=1e-3)


def test_the_file_takes_any_size(exported, exporter):
    path, _ = exported
    run = onnx_file.load(path.read_bytes())
    sizes = [(3, 5), (64, 64), (700, 45), (20, 400), (640, 900)]
    assert check(run, exporter.live, [probe_image(*size) for size in sizes]).matched > 50
    for height, width in [(1, 1), (1, 500)]:
        shapes = [output.shape for output in run(probe_image(height, width), 1.0)]
        assert shapes == [(0, 4), (0,), (0,), (0, height, width)]
    onnx.checker.check_model(path)


def test_the_exported_resize_gives_pillows_bytes():
    from detectron2.data import transforms

    class Resize(torch.nn.Module):
        with_masks = is_rotated = False

        def forward(self, image, min_score):
            # In the place of the scores, which have one axis.
            resized = resize_shortest_edge(image, 64, 96)
            return min_score.expand(1, 4), resized.flatten(), torch._shape_as_tensor(resized)

    with pytest.warns():
        run = onnx_file.load(onnx_file.serialise(Resize(), onnx_file.as_tensors(probe_image(70, 80), 0), {}))
    random = np.random.default_rng(0)
    halves = [(128, side) for side in range(129, 192, 2)] + [(side, 192) for side in range(3, 128, 2)]
    # Pillow's order of passes turns at 192 x 96, whose height shrinks just twice as much as its width.
    tall = [(3000, 20), (192, 95), (192, 96), (192, 97), (193, 96)]
    for size in [(1, 1), (64, 96), (1500, 2000), *tall, *halves, *random.integers(5, 400, (150, 2))]:
        image = random.integers(0, 256, (*size, 3), np.uint8)
        expected = transforms.ResizeShortestEdge(64, 96).get_transform(image).apply_image(image)
        _, pixels, shape = run(image, 0)
        np.testing.assert_array_equal(pixels.reshape(shape).transpose(1, 2, 0), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"INPUT.FORMAT": "BGR", "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0},
        {"INPUT.MIN_SIZE_TEST": 0, "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True},
    ],
)
def test_faster_rcnn_exports_with_other_settings(save_model, tmp_path, settings):
    agreement = Exporter(save_model(**settings)).write(tmp_path / "model", "onnx", [probe_image(33, 44)])
    assert agreement.images == 4 and agreement.matched > 40
    assert len(onnx_file.load((tmp_path / "model").read_bytes())(probe_image(9, 9), 0.5)) == 3


def test_a_mask_head_with_group_norm_survives_no_detections(save_model, tmp_path):
    run = save_model(MASK, **{"MODEL.ROI_MASK_HEAD.NORM": "GN", "MODEL.ROI_MASK_HEAD.CONV_DIM": 32})
    assert Exporter(run).write(tmp_path / "model.onnx").mask_pixels


def imitation(live, spoil):
    """A stand-in for a file: the live model's prediction, with the fields that `spoil` returns."""

    def run(image, min_score):
        with keeping_scores_above(live.model, min_score):
            found = live(image)
        found = types.SimpleNamespace(**rows(found, slice(None)) | spoil(found))
        return [found.boxes, found.scores, found.classes, found.masks]

    return run


def rows(found, which):
    return {name: getattr(found, name)[which] for name in ("boxes", "scores", "classes", "masks")}


def invent_one_if_none(found):
    masks = np.ones((1, *found.image.shape[:2]), bool)
    one = {"boxes": np.ones((1, 4)), "scores": np.ones(1), "classes": np.ones(1), "masks": masks}
    return {} if len(found.scores) else one


FAULTS = {
    "boxes": lambda found: {"boxes": found.boxes + 0.1},
    "NaN": lambda found: {"boxes": found.boxes * np.nan},
    "scores": lambda found: {"scores": found.scores * 0.99},
    "classes": lambda found: {"classes": found.classes + 1},
    "masks": lambda found: {"masks": np.roll(found.masks, 1, axis=2)},
    "mask size": lambda found: {"masks": found.masks[:, 1:]},
    "missing": lambda found: rows(found, slice(0, None, 2)),
    "doubled": lambda found: rows(found, np.arange(len(found.scores)).repeat(2)),
    "never empty": invent_one_if_none,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_catches(exporter, fault):
    with pytest.raises(Disagreement, match="on a 70x50 image"):
        check(imitation(exporter.live, FAULTS[fault]), exporter.live, [probe_image(50, 70)])


def test_the_check_compares_detections_even_if_the_model_sees_only_background(save_model):
    run = save_model(MASK, **{"MODEL.FPN.NORM": ""})  # whose scores lie close together
    live, image = Predictor(run, 0.001), probe_image(50, 70)
    background = live.model.roi_heads.box_predictor.cls_score.bias.data[-1:]
    background += 25
    assert not len(live(image).scores)
    assert (
        check(imitation(live, lambda found: rows(found, slice(None, None, -1))), live, [image]).matched > 10
    )
    with pytest.raises(Disagreement, match="match"):
        check(imitation(live, FAULTS["scores"]), live, [image])
    background += 1000
    with pytest.raises(Disagreement, match="nothing to compare"):
        check(imitation(live, lambda found: {}), live, [image])


def test_the_wrong_roi_align_fails_the_check_and_leaves_no_file(faster_run, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "OPSET", 15)
    with pytest.raises(UserError, match=r"fails its check .* of which \d+ match"):
        Exporter(faster_run).write(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_model_that_does_not_trace_is_refused(exporter, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Detector, "forward", lambda self, image, min_score: torch.linalg.eigvals(image[:3, 0] * 1.0)
    )
    with pytest.raises(UserError, match=r"does not trace to ONNX.*linalg_eig"):
        exporter.write(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_cascade_predicts_but_is_not_exported(save_model, tmp_path, capsys):
    cascade = {
        "MODEL.ROI_HEADS.NAME": "GIoUCascadeROIHeads",
        "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
    }
    run = save_model(MASK, **cascade)
    assert len(Predictor(run, 0.1)(probe_image(50, 70)).masks)
    assert main(["export", str(run), "--output", str(tmp_path / "model.onnx")]) == 1
    assert "Cascade R-CNN, which does not trace" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_deformable_convolution_is_refused(save_model):
    with pytest.raises(UserError, match="deformable convolution, which does not trace"):
        Exporter(save_model(**{"MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False, False, False, True]}))


@pytest.mark.parametrize(
    "flags",
    ["--format torchscript --output a.onnx", "--output a.pt", "--output a", "--format onnx --output a.PT"],
)
def test_what_used_to_ask_for_torchscript_is_refused(faster_run, tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    assert main(["export", str(faster_run), *flags.split()]) == 1
    assert "dropped TorchScript" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("file", "name"), [("a.onnx", "torchscript"), ("a.pt", "onnx")])
def test_the_library_refuses_torchscript_too(exporter, tmp_path, file, name):
    with pytest.raises(UserError, match="dropped TorchScript"):
        exporter.write(tmp_path / file, name)
    assert not list(tmp_path.iterdir())


def test_an_existing_file_is_kept(exporter, tmp_path):
    (path := tmp_path / "model.onnx").write_text("precious")
    with pytest.raises(UserError, match="exists"):
        exporter.write(path)
    assert path.read_text() == "precious"


def test_the_file_gives_rotated_boxes(save_model, tmp_path):
    import onnxruntime

    Exporter(run := save_model(ROTATED)).write(tmp_path / "model.onnx")
    inputs = {"image": probe_image(150, 200), "min_score": np.array(0.9, np.float32)}
    [found] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["rotated_boxes"], inputs)
    expected = Predictor(run, 0.9)(inputs["image"]).rotated_boxes
    assert np.ptp(expected[:, 4]) > 10
    np.testing.assert_allclose(sorted(found.tolist()), sorted(expected.tolist()), rtol=1e-3, atol=0.02)
