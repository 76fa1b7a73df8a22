import os
import subprocess
import sys
import zipfile

import pytest
from PIL import Image
from tiny import ROOT

from giou_rcnn.cli import COMMANDS, main


def python(code, cwd=None, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "first",
    [
        "detectron2",
        "giou_rcnn; giou_rcnn.register()",
        "giou_rcnn.config.files",
        "giou_rcnn.modeling.rcnn.roi_heads",
    ],
)
def test_the_environment_module_registers_in_any_import_order(first):
    code = f"""
import {first}
from detectron2 import model_zoo
from detectron2.modeling import ROI_HEADS_REGISTRY
cfg = model_zoo.get_config("GIoU/COCO-Detection/faster_rcnn_R_50_FPN_giou_1x.yaml")
print(ROI_HEADS_REGISTRY.get(cfg.MODEL.ROI_HEADS.NAME).__name__)
"""
    result = python(code, DETECTRON2_ENV_MODULE="giou_rcnn")
    assert (result.stdout, result.stderr) == ("GIoUROIHeads\n", "")


def test_help_needs_no_torch():
    code = f"""
import contextlib, sys
from giou_rcnn.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
sys.exit("torch" in sys.modules)
"""
    result = python(code)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("usage: giou-rcnn") == len(COMMANDS)


def test_without_detectron2_the_error_says_how_to_get_it():
    result = python(
        "import sys; sys.modules['detectron2'] = None; from giou_rcnn.cli import main; exit(main(['train']))"
    )
    assert result.returncode == 1
    assert "giou-rcnn install-detectron2" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_zoo_that_lacks_pkg_resources_does_not_stop_our_commands(train):
    """As a user's own Detectron2 does beside today's setuptools."""
    code = f"""
import sys

class WithoutPkgResources:
    def find_spec(name, path, target):
        if name == "detectron2.model_zoo":
            raise ModuleNotFoundError(name="pkg_resources")

sys.meta_path.insert(0, WithoutPkgResources)
from giou_rcnn.cli import main
sys.exit(main({["train", *train.arguments()]}))
"""
    result = python(code)
    assert result.returncode == 0, result.stderr
    assert (train.output / "results.json").exists()


def test_the_wheel_brings_its_configs(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    code = "from giou_rcnn.config.shipped import *; print(*map(find_config, config_names()), sep='\\n')"
    found = python(code, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site")).stdout.splitlines()
    assert len(found) == len(list(ROOT.glob("configs/*/*.yaml")))
    assert all(path.startswith(str(tmp_path)) for path in found)


def test_the_demo_runs_the_real_model_and_keeps_earlier_demos(tmp_path):
    (tmp_path / "demo_1").mkdir()
    assert main(["demo", "--output", str(tmp_path), "--steps", "2"]) == 0
    assert Image.open(tmp_path / "demo_2/detections.png").size == (960, 640)
    assert not any((tmp_path / "demo_1").iterdir())
