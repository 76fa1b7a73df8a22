"""An error of ours shows as ours, and a run's folder says how it ended."""

import json
import os
import signal
import subprocess
import sys

import pytest
from tiny import ROOT

from giou_rcnn.checkpoint.run_folder import RunFolder
from giou_rcnn.checkpoint.status import Status, read_status
from giou_rcnn.engine.trainer import Trainer

# Spawned processes import the main script again, so each of them gets the fault.
FAULTY = """
import sys
from detectron2.utils import comm
from giou_rcnn.cli import main
from giou_rcnn.engine.trainer import Trainer

step = Trainer.step

def faulty(self, *arguments):
    if comm.get_rank() == {rank} and self.steps == 1:
        {fault}
    return step(self, *arguments)

Trainer.step = faulty
if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
"""


def status_of(train):
    return json.loads((train.output / "status.json").read_text())


def on_two_processes(train, tmp_path, rank, fault):
    (script := tmp_path / "faulty.py").write_text(FAULTY.format(rank=rank, fault=fault))
    command = [sys.executable, script, "train", *train.arguments("--num-gpus", 2)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


def test_a_fault_in_the_first_step_is_not_blamed_on_the_settings(train, monkeypatch):
    monkeypatch.setattr("giou_rcnn.modeling.rcnn.box_predictor.log_overlaps", lambda head, *_: {}[head])
    with pytest.raises(KeyError) as raised:
        train()
    assert "fault in giou-rcnn" in raised.value.__notes__[0]
    assert "in box_reg_loss" in (train.output / "log.txt").read_text()
    assert status_of(train)["state"] == "failed"


@pytest.mark.parametrize("rank", [0, 1])
def test_a_fault_in_one_process_is_not_taken_for_its_death(train, tmp_path, rank):
    result = on_two_processes(train, tmp_path, rank, "raise RuntimeError('Connection of two layers')")
    assert result.returncode == 1
    assert "has died" not in result.stderr
    for text in result.stderr, (train.output / "log.txt").read_text():
        assert "in faulty" in text
        assert "RuntimeError: Connection of two layers" in text


def test_a_divergence_of_one_process_alone_is_recorded(train, tmp_path):
    result = on_two_processes(train, tmp_path, 1, "raise self._diverged('the proposals hold NaN', 1)")
    assert result.returncode == 3
    assert status_of(train)["state"] == "diverged"


def test_the_status_follows_a_run_through_divergence_a_stop_and_its_end(train, monkeypatch):
    assert train(**{"MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT": 1e30}) == 3
    assert status_of(train)["state"] == "diverged"
    assert "diverged at iteration 0" in status_of(train)["message"]

    step, seen = Trainer.step, []

    def signalled(self, *arguments):
        seen.append(status_of(train)["state"])
        os.kill(os.getpid(), signal.SIGTERM)
        return step(self, *arguments)

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(Trainer, "step", signalled)
        train("--resume")
    assert (seen[0], status_of(train)["state"]) == ("running", "stopped")
    assert train("--resume") == 0
    assert status_of(train) == {"state": "finished", "message": ""}


def test_a_folder_from_before_the_status_file_keeps_its_divergence(train):
    assert train(**{"MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT": 1e30}) == 3
    folder = RunFolder(train.output)
    message = read_status(folder).message
    folder.status.unlink()
    assert read_status(folder) == Status("diverged", message.splitlines()[0])


def test_a_fault_before_the_first_step_reaches_the_log(train, monkeypatch):
    monkeypatch.setattr("giou_rcnn.engine.job.make_model", None)
    with pytest.raises(TypeError):
        train()
    assert "Traceback" in (train.output / "log.txt").read_text()


@pytest.mark.parametrize("setting", [{"SOLVER.STEPS": ("1", "2")}, {"MODEL.RPN.BATCH_SIZE_PER_IMAGE": -1}])
def test_a_bad_setting_is_not_taken_for_a_fault(train, capsys, setting):
    assert train(**setting) == 1
    assert next(iter(setting)) in capsys.readouterr().err


def test_a_second_machine_needs_no_shared_folder(train, tmp_path):
    flags = "--num-machines", 2, "--dist-url", f"file://{tmp_path}/store", "--machine-rank"
    machines = [train.start(*flags, rank, output=tmp_path / f"disk{rank}") for rank in range(2)]
    printed = [machine.communicate()[0] for machine in machines]
    assert [machine.returncode for machine in machines] == [0, 0], printed
    assert not (tmp_path / "disk1").exists()
