"""Runs and a study that release 4cb9b70 made still open, predict alike and resume.

That release's own Python (3.12, torch 2.10, a compiled Detectron2) wrote the archive, by running
`tests/released/make.py tests/released/4cb9b70.tar.xz`. It holds narrow models on generated shapes:

- finished/: a Faster R-CNN at its last step.
- polygon/: a Mask R-CNN that SIGTERM stopped two steps before its end.
- bitmask/: the same, but one val mask is RLE, for which that release also trained on bitmasks.
- study/: two Mask R-CNNs on the data of bitmask/, of which the second was stopped likewise.
- expected/: what that release predicted from each, and the weights that it reached on resuming.

Never make it again with newer code: users' folders stay as they are.
"""

import json
import tarfile

import numpy as np
import pytest
import torch
from tiny import ROOT, weights_of

from giou_rcnn import Predictor
from giou_rcnn.cli import main
from giou_rcnn.data.images import read_image
from giou_rcnn.data.pixel_range import range_to_use

RUNS = {"finished": "finished", "polygon": "polygon", "bitmask": "bitmask", "study": "study/giou/seed_0"}


@pytest.fixture
def released(tmp_path):
    """As if the data had always been here. The initial weights are gone, since resuming needs none."""
    with tarfile.open(ROOT / "tests/released/4cb9b70.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in [*tmp_path.rglob("config.yaml"), tmp_path / "study/study.json", tmp_path / "commands.json"]:
        path.write_text(path.read_text().replace("/tmp/released/data", str(tmp_path / "data")))
    return tmp_path


def assert_ends_as_it_did(released, name, stopped):
    """Compare what the last two steps changed, which a lost momentum or another batch would spoil."""
    ours = weights_of(released / RUNS[name] / "model_final.pth")
    theirs = weights_of(released / f"expected/{name}.pth")
    assert ours.keys() == theirs.keys()
    change, error = (torch.cat([(w[key] - theirs[key]).flatten() for key in theirs]) for w in (stopped, ours))
    assert error.norm() < 1e-3 * change.norm()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_predicts_alike(released, name):
    found = Predictor(released / RUNS[name], 0.0, ["MODEL.DEVICE", "cpu"])(released / "data/val/0001.png")
    expected = np.load(released / f"expected/{name}.npz")
    assert len(expected["scores"]) > 10
    np.testing.assert_allclose(found.scores, expected["scores"], rtol=1e-4)
    # Nearly equal scores may come in either order.
    gaps = np.abs(expected["boxes"][:, None] - found.boxes).max(axis=2)
    gaps += expected["classes"][:, None] != found.classes
    assert gaps.min(axis=1).max() < 0.01
    if name != "finished":
        assert (found.masks[gaps.argmin(axis=1)] != expected["masks"]).sum() < 1e-3 * expected["masks"].sum()


@pytest.mark.parametrize("repeat_command", [False, True])
@pytest.mark.parametrize("name", ["polygon", "bitmask"])
def test_an_unfinished_run_resumes(released, name, repeat_command):
    stopped = weights_of(released / name / "model_last.pth")
    command = json.loads((released / "commands.json").read_text())[name] if repeat_command else ["train"]
    assert main([*command, "--resume", "OUTPUT_DIR", str(released / name)]) == 0
    assert f"MASK_FORMAT: {name}" in (released / name / "config.yaml").read_text()
    assert_ends_as_it_did(released, name, stopped)


def test_a_finished_run_scores_alike_and_trains_on(released):
    run = released / "finished"
    assert main(["train", "--eval-only", "OUTPUT_DIR", str(run)]) == 0
    before, after = (
        sorted(found["score"] for found in json.loads((folder / "detections.json").read_text()))
        for folder in (run, run / "eval_1")
    )
    assert before and after == pytest.approx(before, rel=1e-4)
    assert main(["train", "--resume", "OUTPUT_DIR", str(run), "SOLVER.MAX_ITER", "41"]) == 0
    assert "Resuming after step 40 of 41" in (run / "log.txt").read_text()


def test_a_study_opens_and_finishes_only_its_unfinished_run(released, monkeypatch):
    monkeypatch.setattr("giou_rcnn.study.scores.RESAMPLES", 30)
    study = released / "study"
    stopped = weights_of(released / RUNS["study"] / "model_last.pth")

    def statuses_after(*flags):
        assert main(["study", "--output", str(study), *flags]) == 0
        return [run["status"] for run in json.loads((study / "study.json").read_text())["findings"]["runs"]]

    assert statuses_after("--report-only") == ["finished", "unfinished"]
    assert statuses_after() == ["finished", "finished"]
    assert list(study.glob("*/*/console.txt")) == [released / RUNS["study"] / "console.txt"]
    assert_ends_as_it_did(released, "study", stopped)


def test_a_model_without_a_range_reads_16_bits_as_before_unless_they_would_be_black(released):
    stored = Predictor(released / "finished").pixel_range
    assert read_image(np.full((2, 2), 40 * 256, np.uint16), range_to_use(stored, (0, 16000))).max() == 40
    assert range_to_use(stored, (0, 1000)) == (0, 1023)
