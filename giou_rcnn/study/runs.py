"""One arm with one seed: its commands, and what its folder says of it."""

import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from giou_rcnn.checkpoint.run_folder import RunFolder
from giou_rcnn.checkpoint.status import read_status
from giou_rcnn.engine.history import read_metrics
from giou_rcnn.errors import UserError
from giou_rcnn.modeling import pretrained
from giou_rcnn.study.arms import Arm
from giou_rcnn.study.plan import Plan, changed_settings, learning_settings

RunState = Literal["finished", "diverged", "unfinished"]

# The study has looked for leaks once, and needs no checkpoint but each run's last.
_FOR_EVERY_RUN: dict[str, Any] = {"GIOU.ALLOW_LEAKS": True, "GIOU.KEEP_CHECKPOINTS": 0}


@dataclass(frozen=True)
class Outcome:
    arm: str
    seed: int
    status: RunState
    divergence: str | None = None
    seconds: float | None = None  # of training, if it has finished


@dataclass(frozen=True)
class Run:
    plan: Plan
    arm: Arm
    seed: int
    folder: RunFolder

    @property
    def name(self) -> str:
        return f"{self.arm.name}, seed {self.seed}"

    @property
    def console(self) -> Path:
        return self.folder.path / "console.txt"

    def detections(self, role: str) -> Path | None:
        """The saved detections on "val" or "test", once they are complete."""
        if role == "val":
            results = [self.folder.results]
        else:  # after an interrupted evaluation, the next one writes to a subfolder
            results = sorted((self.folder.path / role).rglob(self.folder.results.name))
        saved = [path.with_name("detections.json") for path in results if path.exists()]
        return next((path for path in saved if path.exists()), None)

    def divergence(self) -> str | None:
        status = read_status(self.folder)
        if status is None or status.state != "diverged":
            return None
        return status.message.splitlines()[0].partition(". ")[0].removeprefix("Training ")

    def status(self) -> RunState:
        if self.divergence():
            return "diverged"
        return "finished" if all(map(self.detections, self.plan.scored_on)) else "unfinished"

    def outcome(self) -> Outcome:
        status, paces = (
            self.status(),
            [row["time"] for row in read_metrics(self.folder.metrics) if "time" in row],
        )
        seconds = statistics.median(paces) * self.plan.steps if paces and status == "finished" else None
        return Outcome(self.arm.name, self.seed, status, self.divergence(), seconds)

    def steps_done(self) -> int:
        rows = read_metrics(self.folder.metrics)
        return int(rows[-1]["iteration"]) + 1 if rows else 0

    def remaining_commands(self) -> list[list[str]]:
        if self.divergence():
            return []
        commands = {"val": self._train_command, "test": self._test_command}
        return [commands[role]() for role in self.plan.scored_on if not self.detections(role)]

    def check_belongs(self) -> None:
        """Refuse a run that was started by hand with other settings, or after the config file changed."""
        if (cfg := self.folder.read_config()) is None:
            return
        # A run takes these from its initial weights, whose name is compared.
        from_weights = {*pretrained.NEEDED_SETTINGS, "GIOU.CLASS_NAMES", "GIOU.PIXEL_RANGE"}
        expected = {key: value for key, value in self.plan.settings.items() if key not in from_weights}
        if changes := changed_settings(expected | self._own_settings(), learning_settings(cfg)):
            raise UserError(
                f"{self.folder.path} was not trained with the study's settings: {'; '.join(changes)}. "
                "Move it away, or choose another --output."
            )

    def _own_settings(self) -> dict[str, Any]:
        return self.arm.overrides | {"SEED": self.seed}

    def _train_command(self) -> list[str]:
        plan = self.plan
        flags = ["--resume", "--config-file", plan.config_file, "--val", plan.scored_on["val"]]
        settings = (
            _FOR_EVERY_RUN
            | plan.former_defaults
            | plan.overrides
            | self._own_settings()
            | {"OUTPUT_DIR": self.folder.path}
        )
        if len(plan.train) == 1:
            return self._command([*flags, "--train", plan.train[0]], settings)
        return self._command(flags, {"DATASETS.TRAIN": tuple(plan.train)} | settings)

    def _test_command(self) -> list[str]:
        # The rest of the config travels with the weights.
        place = {k: v for k, v in self.plan.overrides.items() if k in ("MODEL.DEVICE", "GIOU.VAL_IMAGES")}
        settings = (
            _FOR_EVERY_RUN
            | place
            | {"MODEL.WEIGHTS": self.folder.path, "OUTPUT_DIR": self.folder.path / "test"}
        )
        return self._command(["--eval-only", "--val", self.plan.scored_on["test"]], settings)

    def _command(self, flags: list[str], settings: dict[str, Any]) -> list[str]:
        if self.plan.gpus_per_run > 1:
            flags = [*flags, "--num-gpus", str(self.plan.gpus_per_run)]
        words = [str(word) for setting in settings.items() for word in setting]
        return [sys.executable, "-m", "giou_rcnn", "train", *flags, *words]


def runs_of(plan: Plan, output: Path) -> list[Run]:
    """Seed by seed, so that a study cut short has pairs to compare."""
    return [
        Run(plan, arm, seed, RunFolder(output / arm.folder / f"seed_{seed}"))
        for seed in range(plan.seeds)
        for arm in plan.arms
    ]
