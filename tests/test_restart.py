import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from giou_rcnn.cli.restart import tuned_environment

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")

SCRIPT = str(Path(__file__).parents[1] / "tools/train_net.py")


def launches(folder, *arguments, **variables):
    """The tunables with which each interpreter started, on a machine without a GPU."""
    (folder / "sitecustomize.py").write_text(
        "import os; print('launch', os.getenv('GLIBC_TUNABLES'), flush=True)"
    )
    environment = os.environ | {"PATH": str(folder), "PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    for name in "GLIBC_TUNABLES", "GIOU_RCNN_NO_RESTART":
        environment.pop(name, None)
    environment |= variables
    command = [sys.executable, *arguments, "--help"]
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    assert output.count("usage: giou-rcnn") == 1
    return [line.split()[1] for line in output.splitlines() if line.startswith("launch")]


@pytest.mark.parametrize("arguments", [[SCRIPT], ["-u", SCRIPT], ["-m", "giou_rcnn", "train"]])
def test_training_starts_again_once(tmp_path, arguments):
    first, second = launches(tmp_path, *arguments)
    assert first == "None"
    assert "tcache_count=0" in second


def test_other_commands_wrappers_and_those_who_decline_do_not(tmp_path):
    assert launches(tmp_path, "-m", "giou_rcnn", "check") == ["None"]
    assert launches(tmp_path, SCRIPT, GIOU_RCNN_NO_RESTART="1") == ["None"]
    wrapper = f"import runpy; runpy.run_path({SCRIPT!r}, run_name='__main__')"
    assert launches(tmp_path, "-c", wrapper) == ["None"]
    assert launches(tmp_path, "-m", "cProfile", "-o", tmp_path / "profile", SCRIPT) == ["None"]


def test_the_users_own_values_stay(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    tuned = tuned_environment({"GLIBC_TUNABLES": "glibc.malloc.hugetlb=0"})
    assert tuned == {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=0:glibc.malloc.tcache_count=0"}


def test_a_gpu_machine_is_left_alone(monkeypatch):
    monkeypatch.setattr(shutil, "which", {"nvidia-smi": "found"}.get)
    assert tuned_environment({}) == {}
