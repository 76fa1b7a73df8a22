"""What a folder holds of an earlier run, and whether today's job may go on with it."""

import logging

from detectron2.config import CfgNode

from giou_rcnn.checkpoint.file import Checkpoint
from giou_rcnn.checkpoint.run_folder import RunFolder
from giou_rcnn.config.checks import depends_on_batch_split
from giou_rcnn.config.overrides import apply_settings, as_lists, flatten
from giou_rcnn.config.roles import PLACE, role_of
from giou_rcnn.errors import UserError
from giou_rcnn.loading.job_data import JobData

logger = logging.getLogger(__name__)


def refuse_used(folder: RunFolder, resume: bool) -> None:
    if folder.is_used() and not resume:
        raise UserError(
            f"{folder.path} holds a run already. Add --resume to go on, or set another OUTPUT_DIR."
        )


def checkpoint_to_resume(folder: RunFolder, resume: bool) -> Checkpoint | None:
    """None where the run starts from its first step, as one that never reached a checkpoint does."""
    if not folder.is_used():
        return None
    refuse_used(folder, resume)
    checkpoint = folder.latest_checkpoint()
    if not (checkpoint.config if checkpoint else folder.read_config() and not folder.results.exists()):
        raise UserError(
            f"{folder.path} has no giou_rcnn checkpoint to resume from. "
            "Set another OUTPUT_DIR; any checkpoint can be its MODEL.WEIGHTS."
        )
    return checkpoint


def reconcile(cfg: CfgNode, data: JobData, checkpoint: Checkpoint) -> None:
    """Say what changes, or refuse. A change that cannot take effect is undone, so that it is not recorded."""
    assert checkpoint.config is not None
    advice = f"start a new run in another OUTPUT_DIR; its MODEL.WEIGHTS can be {checkpoint.source}"
    if checkpoint.data_digest != data.digest or checkpoint.images_digest not in ("", data.images_digest):
        raise UserError(
            f"Cannot resume {cfg.OUTPUT_DIR}: the train or val labels are not those that it began with. "
            f"Put them back, or {advice}"
        )
    if checkpoint.steps > cfg.SOLVER.MAX_ITER:
        raise UserError(f"{checkpoint.source} has taken {checkpoint.steps} steps, past SOLVER.MAX_ITER")

    before = flatten(checkpoint.config)
    changes = {
        key: f"{key} {before[key]} -> {value}"
        for key, value in flatten(cfg).items()
        if as_lists(value) != as_lists(before[key]) and role_of(key) is not PLACE
    }
    if refused := [text for key, text in changes.items() if not role_of(key).resuming_may_change]:
        raise UserError(
            f"Cannot resume {cfg.OUTPUT_DIR} with changed settings: {'; '.join(refused)}. "
            f"Undo them, or {advice}"
        )
    finished = checkpoint.steps == cfg.SOLVER.MAX_ITER
    for key, text in changes.items():
        if key == "MODEL.WEIGHTS" or (finished and key != "SOLVER.MAX_ITER"):
            logger.warning("Too late to take effect, and so ignored: %s", text)
            apply_settings(cfg, {key: before[key]})
        else:
            logger.info("Changed from here on: %s", text)
            if key == "GIOU.ACCUMULATION_STEPS" and depends_on_batch_split(cfg):
                logger.warning("That changes the updates, since batch norm sees one micro-batch at a time")
