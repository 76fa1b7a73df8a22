"""What a command asks for, before the weights and the data have had their say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from giou_rcnn.checkpoint.run_folder import RunFolder, read_trained
from giou_rcnn.config.checks import check_settings
from giou_rcnn.config.defaults import default_config
from giou_rcnn.config.files import add_implied_settings, names_device, read_config
from giou_rcnn.config.overrides import LENGTH, apply_settings, flatten, steps_for
from giou_rcnn.config.yaml_files import read_settings
from giou_rcnn.engine.devices import refuse_missing_gpu
from giou_rcnn.errors import UserError
from giou_rcnn.loading.catalog import is_registered
from giou_rcnn.plugin.registration import register

PATH_SETTINGS = ("GIOU.IMAGES", "GIOU.VAL_IMAGES", "MODEL.WEIGHTS")
USUAL_CONFIG = "GIoU/finetune/faster_rcnn_R_50_FPN_giou.yaml"


@dataclass(frozen=True)
class JobRequest:
    config_file: str = ""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    resume: bool = False
    eval_only: bool = False
    epochs: float | None = None
    val_share: float | None = None
    owns_process: bool = True  # else it runs within the user's program

    def leaves_config_open(self) -> bool:
        """Whether this is a new run whose config is to be chosen from its data."""
        if self.config_file or self.eval_only or "DATASETS.TRAIN" not in self.overrides:
            return False
        output = self.overrides.get("OUTPUT_DIR")
        return not self.resume or (output is not None and RunFolder(output).read_config() is None)

    def stated_config(self) -> CfgNode:
        """The config file, or else the one stored with the run or the weights, under the overrides."""
        register()
        name = USUAL_CONFIG if self.leaves_config_open() else self.config_file
        cfg = read_config(name, self.overrides) if name else self._stored_config()
        apply_settings(cfg, self.overrides)
        # Absolute, so that the stored config serves from any working directory.
        for role in ("TRAIN", "TEST"):
            names = cfg.DATASETS[role]
            cfg.DATASETS[role] = tuple(n if is_registered(n) else str(Path(n).absolute()) for n in names)
        paths = {key: value for key in PATH_SETTINGS if (value := flatten(cfg)[key]) and "://" not in value}
        apply_settings(cfg, {key: str(Path(path).absolute()) for key, path in paths.items()})
        add_implied_settings(cfg, self.overrides)
        check_settings(cfg, self.overrides)
        return cfg

    def device(self, num_gpus: int | None) -> str:
        """Where the job will run. `num_gpus` is what the command asks for, if it does."""
        device = self.stated_config().MODEL.DEVICE
        in_file = self.config_file and names_device(read_settings(self.config_file, {}))
        if device == "cpu" and not in_file and "MODEL.DEVICE" not in self.overrides:
            refuse_missing_gpu(num_gpus)
        return device

    def _stored_config(self) -> CfgNode:
        output = self.overrides.get("OUTPUT_DIR", default_config().OUTPUT_DIR)
        cfg = None
        if self.eval_only and "MODEL.WEIGHTS" in self.overrides:
            cfg = read_trained(self.overrides["MODEL.WEIGHTS"]).config
        elif self.resume or self.eval_only:
            cfg = RunFolder(output).read_config()
        if cfg is None:
            raise UserError(
                "Name labels with --train or a config with --config-file. "
                "For --resume and --eval-only, name the OUTPUT_DIR of a run."
            )
        RunFolder(output).adopt_split(cfg)
        cfg.OUTPUT_DIR = output
        if cfg.GIOU.STEPS_FOLLOW_LENGTH:
            cfg.SOLVER.STEPS = steps_for(flatten(cfg), self.overrides.get(LENGTH, cfg.SOLVER.MAX_ITER))
        if self.eval_only and "DATASETS.TEST" in self.overrides:
            cfg.GIOU.VAL_IMAGES = ""  # that was the folder of other labels
            cfg.GIOU.ALLOW_LEAKS = False
        return cfg
