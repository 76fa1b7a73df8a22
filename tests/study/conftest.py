import json
import shutil

import pytest
from tiny import FASTER, NARROW, words

from giou_rcnn.cli import main
from giou_rcnn.data.synthetic import generate_shapes


class StudyCommand:
    """`giou-rcnn study` with the narrow model, on a copy of the shapes that a test may alter."""

    def __init__(self, data, backbone, output):
        self.data, self.backbone, self.output = data, backbone, output

    def arguments(self, flags="", config=FASTER, **settings):
        settings = (
            {k: v for k, v in NARROW.items() if k != "SEED"} | {"MODEL.WEIGHTS": self.backbone} | settings
        )
        data = ["--train", self.data / "train.json", "--val", self.data / "val.json"]
        flags = flags.split() if isinstance(flags, str) else flags
        named = ["--config-file", config, *data, *flags, "--output", self.output]
        return ["study", *map(str, named), *words(settings)]

    def __call__(self, flags="", **settings):
        return main(self.arguments(flags, **settings))

    def again(self, flags=""):
        return main(["study", "--output", str(self.output), *flags.split()])

    def opened(self):
        from giou_rcnn.study.planning import reopen_study

        return reopen_study(self.output)

    def simulate(self, errors, seeds=3, flags="", leave_out=(), **settings):
        """Plan a study, and save what a scheduler's runs would, with these box errors by arm."""
        from study.simulated import save_run

        assert self(f"--losses {' '.join(errors)} --seeds {seeds} --print-commands {flags}", **settings) == 0
        study = self.opened()
        for run in study.runs:
            if (run.arm.name, run.seed) not in leave_out:
                save_run(run, study.datasets, errors[run.arm.name])

    def add_test_set(self):
        return generate_shapes(self.data, "test", 8, seed=3, size=64)

    @property
    def saved(self):
        return json.loads((self.output / "study.json").read_text())

    @property
    def page(self):
        return (self.output / "report.html").read_text()


@pytest.fixture
def study(shapes, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("giou_rcnn.study.scores.RESAMPLES", 30)
    return StudyCommand(shutil.copytree(shapes, tmp_path / "data"), backbone, tmp_path / "my study")
