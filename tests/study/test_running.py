import os
import shlex
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

from giou_rcnn.cli import main
from giou_rcnn.engine.history import read_metrics
from giou_rcnn.engine.trainer import Trainer
from giou_rcnn.study.progress import Progress


def test_runs_of_one_seed_differ_only_in_the_loss(study, capsys, monkeypatch):
    seen, step = [], Trainer.step

    def watched(trainer, passes, stop_signal):
        if trainer.steps == 0:
            seen.append([torch.cat([value.flatten() for value in trainer.model.state_dict().values()])])
        seen[-1] += [sample["image"].clone() for samples in passes for sample in samples]
        return step(trainer, passes, stop_signal)

    monkeypatch.setattr(Trainer, "step", watched)
    assert study("--losses l1 giou --seeds 2 --print-commands") == 0
    for line in capsys.readouterr().out.splitlines()[:3]:
        assert main(shlex.split(line)[3:]) == 0

    l1, giou, next_seed = seen
    assert len(l1) == 9 and all(map(torch.equal, l1, giou))
    assert not torch.equal(l1[0], next_seed[0]) and not all(map(torch.equal, l1[1:], next_seed[1:]))
    l1, giou = (read_metrics(run.folder.metrics)[0] for run in study.opened().runs[:2])
    assert l1["loss_box_reg"] != giou["loss_box_reg"]


def test_divergence_under_a_scheduler_is_collected_as_a_result(study, capsys):
    study.simulate({"l1": 0.1, "giou:1e+30": 0.1}, leave_out=[("giou:1e+30", 2)])
    assert main(shlex.split(capsys.readouterr().out.splitlines()[-1])[3:]) == 3
    assert study.again("--print-commands") == 0 and "giou_rcnn train" not in capsys.readouterr().out
    assert study.again("--report-only") == 0 and study.saved["findings"]["complete"]
    assert "diverged in 1 of 3 runs. Its scores leave those out" in study.page
    assert "diverged at iteration" in study.page
    assert study.saved["findings"]["verdict"]["headline"].startswith("giou:1e+30 diverged.")


def test_a_study_outlives_a_divergence_and_then_has_nothing_left_to_run(study, capsys, monkeypatch):
    flags = f"--losses giou:1e30 l1 --seeds 1 --test {study.add_test_set()}"
    assert study(flags) == 0
    findings = study.saved["findings"]
    assert [run["status"] for run in findings["runs"]] == ["diverged", "finished"]
    assert list(findings["scores"]) == ["val", "test"]

    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a run was started again"))
    assert study(flags) == 0
    assert "Keeping 2 of 2 runs" in capsys.readouterr().err and study.saved["findings"] == findings


def test_a_signal_saves_the_run_and_the_next_sitting_resumes_it(study):
    study.simulate({"l1": 0.1, "giou": 0.1}, 1, leave_out=[("giou", 0)], **{"SOLVER.MAX_ITER": 5000})
    run = study.opened().runs[1]
    over = threading.Event()

    def interrupt():
        while not over.wait(0.01):
            if run.steps_done():
                return os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(SystemExit) as stop:
            study.again()
    finally:
        over.set()
    stopped_at = run.steps_done()
    assert stop.value.code == 128 + signal.SIGTERM and run.folder.last.exists()

    [command] = run.remaining_commands()
    assert main([*command[3:], "SOLVER.MAX_ITER", str(stopped_at + 1)]) == 0
    assert f"Resuming after step {stopped_at}" in run.folder.log.read_text() and run.status() == "finished"


@pytest.mark.parametrize(
    "last_words, started", [("error: no weights", 1), ("MemoryError", 2)], ids=["refusal", "crash"]
)
def test_a_refusal_ends_the_study_and_a_crash_only_its_run(study, capsys, monkeypatch, last_words, started):
    failing = [sys.executable, "-c", f"raise SystemExit({last_words!r})"]
    monkeypatch.setattr("giou_rcnn.study.runs.Run._train_command", lambda _: failing)
    assert study("--losses l1 giou --seeds 1") == 1
    assert capsys.readouterr().err.count(last_words.removeprefix("error: ")) == started


def test_jobs_run_at_once(study, monkeypatch, tmp_path, capsys):
    meeting = tmp_path / "meeting"
    os.mkfifo(meeting)  # opening one end waits for the other

    def meet(run):
        mode = "r" if run.arm.name == "l1" else "w"
        code = f"import signal; signal.alarm(20); open({str(meeting)!r}, {mode!r}); print('they met')"
        return [sys.executable, "-c", code]

    monkeypatch.setattr("giou_rcnn.study.runs.Run._train_command", meet)
    study("--losses l1 giou --seeds 1 --jobs 2")
    assert capsys.readouterr().err.count("they met") == 2


def test_time_left_rests_on_the_steps_of_this_sitting(study, capsys, monkeypatch):
    assert study("--losses l1 giou --seeds 2 --print-commands", **{"SOLVER.MAX_ITER": 100}) == 0
    runs = study.opened().runs
    resumed = runs[1]
    resumed.folder.path.mkdir(parents=True)
    resumed.folder.metrics.write_text('{"iteration": 19}\n')
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    progress = Progress(runs, runs[1:])
    progress.started(resumed)
    resumed.folder.metrics.write_text('{"iteration": 59}\n')
    monkeypatch.setattr(time, "monotonic", lambda: 80)
    progress.refresh()
    assert "1 of 4 runs, 40% of the steps, about 08:00 left" in capsys.readouterr().err
