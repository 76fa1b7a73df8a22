"""What a job writes and says when it ends."""

import logging
from typing import NamedTuple

from detectron2.config import CfgNode

from giou_rcnn.checkpoint.run_folder import RunFolder
from giou_rcnn.config.overrides import flatten
from giou_rcnn.engine.history import read_metrics
from giou_rcnn.engine.validation import Results, in_stock_shape
from giou_rcnn.families import family_of
from giou_rcnn.files import atomic_write, write_json
from giou_rcnn.loading.job_data import JobData
from giou_rcnn.metrics import format_results
from giou_rcnn.report.detector import detector_report
from giou_rcnn.report.page import with_data_folder

logger = logging.getLogger(__name__)


class Ending(NamedTuple):
    folder: RunFolder
    cfg: CfgNode
    data: JobData
    results: dict[str, Results]  # by data set


def write_ending(ending: Ending) -> None:
    folder = ending.folder
    write_json(folder.results, in_stock_shape(ending.results))
    for name, scores in ending.results.items():
        table = (
            format_results(scores) if "bbox" in scores else "It has no labels, so only detections are saved."
        )
        logger.info("\n%s\n%s\n", name, table)
    with atomic_write(folder.report) as stream:
        stream.write(_report(ending))
    logger.info("Report: %s", folder.report)
    logger.info("Saved in %s", folder.path)


def _report(ending: Ending) -> bytes:
    """On the first validation set, which also decides the best checkpoint and the threshold."""
    folder, cfg, data, results = ending
    subject, history = family_of(cfg).title(flatten(cfg)), read_metrics(folder.metrics)
    if not data.test:
        return detector_report(subject, {}, None, history)
    name, dataset = next(iter(data.test.items()))
    subject += f", scored on {with_data_folder(name)} · {len(dataset.image_ids):,} images"
    leaks = "This job did not check whether the model was trained on any of these images."
    return detector_report(subject, results[name], dataset, history, [leaks] * cfg.GIOU.ALLOW_LEAKS)
