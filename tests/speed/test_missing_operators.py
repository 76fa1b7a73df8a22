import subprocess
import sys

from tiny import MASK, assert_same_weights


def test_without_a_private_operator_the_plain_path_serves_and_the_kernels_stay_unloaded(train, tmp_path):
    code = f"""
import sys
from giou_rcnn.cli import main
from giou_rcnn.speed import cpu
cpu.ONEDNN_OPERATORS += ("_dropped",)
assert main({["train", *train.arguments(config=MASK, output=tmp_path / "plain")]}) == 0
assert "giou_rcnn.speed.cpu.loops" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("lacks mkldnn._dropped") == 1
    assert train(config=MASK) == 0
    assert_same_weights(tmp_path / "plain/model_final.pth", train.output / "model_final.pth", atol=1e-5)


def test_registering_loads_no_numba():
    code = "import sys, giou_rcnn; giou_rcnn.accelerate; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
