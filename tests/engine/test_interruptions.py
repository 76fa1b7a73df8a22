import multiprocessing
import os
import random
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from tiny import FASTER, MASK, assert_same_weights

from giou_rcnn.checkpoint.file import read_checkpoint
from giou_rcnn.checkpoint.run_folder import RunFolder
from giou_rcnn.cli import main
from giou_rcnn.engine.history import read_metrics

ENDLESS = {
    "SOLVER.MAX_ITER": 10_000,
    "SOLVER.WARMUP_ITERS": 0,
    "SOLVER.CHECKPOINT_PERIOD": 3,
    "TEST.EVAL_PERIOD": 4,
    "DATALOADER.NUM_WORKERS": 2,
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0,
}


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.005)


def finish(process):
    printed = process.communicate(timeout=300)[0]
    assert process.returncode == 0, printed
    return printed


def evaluations(folder):
    return [row for row in read_metrics(folder / "metrics.json") if "bbox/AP" in row]


def test_signals_and_a_kill_end_in_the_unbroken_runs_weights(train, tmp_path):
    folder = RunFolder(train.output)
    steps = 0
    for number in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        process = train.start("--resume", config=MASK, **ENDLESS)
        wait_for(folder.periodic(steps // 3 * 3 + 3), process)
        os.killpg(process.pid, number)
        printed = process.communicate(timeout=300)[0]
        steps = folder.latest_checkpoint().steps
        assert "Traceback" not in printed
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number
            assert f"saved after step {steps}." in printed

    settings = ENDLESS | {"SOLVER.MAX_ITER": steps + 2}
    assert train("--resume", config=MASK, **settings) == 0
    assert train(config=MASK, output=tmp_path / "unbroken", **settings) == 0
    assert_same_weights(tmp_path / "unbroken/model_final.pth", folder.final)
    assert_same_weights(tmp_path / "unbroken/model_best.pth", folder.best)
    assert evaluations(folder.path) == evaluations(tmp_path / "unbroken")


def test_twenty_kills_at_random_moments_lose_nothing(train, tmp_path):
    context = multiprocessing.get_context("forkserver")  # imports torch once, not twenty times
    context.set_forkserver_preload(["giou_rcnn.engine.job", "torch._dynamo"])
    folder, chance = RunFolder(train.output), random.Random(0)
    settings = ENDLESS | {"SOLVER.CHECKPOINT_PERIOD": 2, "TEST.EVAL_PERIOD": 5}
    steps = kills_in_a_save = 0
    for kill in range(20):
        for partial in train.output.glob(".*.partial"):
            partial.unlink()
        process = context.Process(target=main, args=(["train", *train.arguments("--resume", **settings)],))
        process.start()
        if kill % 2:
            while process.is_alive() and not any(train.output.glob(".model_*.partial")):
                time.sleep(0.001)
        else:
            time.sleep(chance.uniform(0, 3))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        kills_in_a_save += any(train.output.glob(".model_*.partial"))
        saved = [read_checkpoint(path, lazily=True).steps for path in train.output.glob("model_*.pth")]
        assert max(saved, default=0) >= steps
        steps = max(saved, default=0)
    assert kills_in_a_save >= 3

    settings["SOLVER.MAX_ITER"] = steps + 6
    assert train("--resume", **settings) == 0
    assert train(output=tmp_path / "unbroken", **settings) == 0
    assert_same_weights(tmp_path / "unbroken/model_final.pth", folder.final)
    assert_same_weights(tmp_path / "unbroken/model_best.pth", folder.best)
    assert evaluations(folder.path) == evaluations(tmp_path / "unbroken")
    print(f"{kills_in_a_save} kills during a save, {steps} steps")


@pytest.mark.parametrize(
    "settings",
    [
        {"MODEL.RESNETS.NORM": "BN"},
        {"GIOU.PRECISION": "bf16"},
        {"GIOU.PRECISION": "fp16"},
        {"SEED": -1},
        {"config": MASK},
    ],
    ids=str,
)
def test_resume_passes_over_a_damaged_checkpoint_and_is_exact(device, train, tmp_path, settings):
    settings = settings | {"SOLVER.CHECKPOINT_PERIOD": 1, "DATASETS.TEST": ()}
    assert train(**settings) == 0
    folder = RunFolder(train.output)
    folder.final.rename(tmp_path / "unbroken.pth")
    folder.periodic(3).write_bytes(folder.periodic(3).read_bytes()[:5000])
    assert train("--resume", **settings | {"SOLVER.CHECKPOINT_PERIOD": 0}) == 0
    assert_same_weights(tmp_path / "unbroken.pth", folder.final)


def test_a_full_disk_is_named_and_loses_no_checkpoint(train, tmp_path, capsys):
    assert train(output=tmp_path / "unbroken") == 0
    assert train(**{"SOLVER.MAX_ITER": 2}) == 0
    (train.output / ".model_final.pth.partial").symlink_to("/dev/full")
    assert train("--resume") == 1
    assert "No space left on device" in capsys.readouterr().err
    assert main(["train", "--resume", "OUTPUT_DIR", str(train.output)]) == 0
    assert_same_weights(tmp_path / "unbroken/model_final.pth", train.output / "model_final.pth")


def test_a_running_jobs_folder_is_refused_even_with_resume(train, capsys):
    process = train.start(**{"SOLVER.MAX_ITER": 10_000})
    try:
        wait_for(train.output / "metrics.json", process)
        assert train("--resume") == 1
        assert "Another job is running" in capsys.readouterr().err
    finally:
        process.kill()
        process.communicate()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("how", ["flags", "torchrun", "machines"])
def test_two_processes_train_and_score_as_one_does(train, tmp_path, how):
    settings = {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0, "GIOU.PRECISION": "fp32", "config": MASK}
    if how == "flags":
        finish(train.start("--num-gpus", 2, **settings))
    elif how == "torchrun":
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        finish(train.start(through=[*torchrun, f"--master-port={free_port()}"], **settings))
    else:
        cluster = ["--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{free_port()}"]
        for machine in [train.start(*cluster, "--machine-rank", rank, **settings) for rank in (0, 1)]:
            finish(machine)
    assert len(list(train.output.glob("events.*"))) == 1
    assert [row["iteration"] for row in read_metrics(train.output / "metrics.json")] == [3, 3]

    # Rank 1's gradients come from its own weights, so this fails too if the ranks drift apart.
    assert train(output=tmp_path / "one", **settings, **{"GIOU.ACCUMULATION_STEPS": 2}) == 0
    assert_same_weights(train.output / "model_final.pth", tmp_path / "one/model_final.pth", atol=1e-6)
    assert train("--eval-only", **settings) == 0
    assert (train.output / "results.json").read_text() == (train.output / "eval_1/results.json").read_text()


def ranks_of(launcher):
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    return [int(pid) for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")
def test_two_processes_save_on_a_signal_and_fail_when_one_dies(train):
    settings = {"SOLVER.MAX_ITER": 10_000, "SOLVER.CHECKPOINT_PERIOD": 2, "config": FASTER}
    folder = RunFolder(train.output)
    process = train.start("--num-gpus", 2, **settings)
    wait_for(folder.periodic(2), process)
    process.terminate()
    printed = process.communicate(timeout=300)[0]
    steps = folder.latest_checkpoint().steps
    assert process.returncode == 128 + signal.SIGTERM, printed
    assert f"saved after step {steps}." in printed

    process = train.start("--num-gpus", 2, "--resume", **settings)
    wait_for(folder.periodic(steps // 2 * 2 + 2), process)
    os.kill(ranks_of(process)[1], signal.SIGKILL)
    printed = process.communicate(timeout=300)[0]
    assert process.returncode == 1
    assert "--resume" in printed
    assert "Traceback" not in printed
