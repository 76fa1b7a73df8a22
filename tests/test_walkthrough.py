"""The commands of docs/walkthrough.md, on a narrow model."""

import re
import shlex
from pathlib import Path

import onnx
from tiny import FASTER, ROOT, narrow, results_of, words

from giou_rcnn.cli import main
from giou_rcnn.data.synthetic import generate_shapes


def test_its_commands_lead_from_photos_to_an_onnx_file(tmp_path, backbone, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = generate_shapes(Path("source"), "old", 30, seed=5, size=64)
    assert main(["convert", str(labels), "--to", "voc", "--output", "photos"]) == 0
    generate_shapes(Path(), "new", 10, seed=6, size=64)
    small = narrow(FASTER, backbone) | {"SOLVER.MAX_ITER": 40, "SOLVER.STEPS": (35,)}

    commands = re.findall(
        r"```sh\ngiou-rcnn (.*?)\n```", (ROOT / "docs/walkthrough.md").read_text(), re.DOTALL
    )
    assert len(commands) == 6
    for command in map(shlex.split, commands):
        own = {key: value for key, value in small.items() if key not in command}
        assert main([*command, *words(own if "--train" in command else {})]) == 0, command

    assert list(Path("samples").iterdir()) and Path("runs/run_1/report.html").is_file()
    assert "bbox" in results_of(Path("runs/run_2/eval_1"))
    assert {"class_names", "min_score"} <= {each.key for each in onnx.load("model.onnx").metadata_props}
