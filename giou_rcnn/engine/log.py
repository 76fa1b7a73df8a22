"""A short log on the terminal, and the full one, with Detectron2's messages, in a file."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path

from tqdm import tqdm

from giou_rcnn.errors import UserError

_SOURCES = ("giou_rcnn", "detectron2", "fvcore", "iopath", "huggingface_hub", "py.warnings")


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        try:
            tqdm.write(prefix + record.getMessage(), file=sys.stdout)
            sys.stdout.flush()
        except OSError:  # a closed pipe or terminal must not end the training
            self.setLevel(logging.CRITICAL)


class JobLog:
    """Messages wait in memory until the job has a folder that it may write to."""

    def __init__(self) -> None:
        self.waiting = MemoryHandler(capacity=1)
        self._file: logging.Handler | None = None
        self.place_for_faults: Path | None = None  # a fault of ours is logged even before the job has begun

    def write_to(self, path: Path) -> None:
        self._file = logging.FileHandler(path, encoding="utf-8")
        self._file.setFormatter(logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s"))
        self.waiting.setTarget(self._file)
        self.waiting.flush()

    def record_fault(self) -> None:
        if not self._file and self.place_for_faults and self.place_for_faults.parent.exists():
            self.write_to(self.place_for_faults)

    def close(self) -> None:
        self.waiting.close()
        if self._file:
            self._file.close()


@contextmanager
def job_log(is_main: bool) -> Iterator[JobLog]:
    log = JobLog()
    log.waiting.setLevel(logging.DEBUG if is_main else logging.ERROR)
    terminal = _Terminal(logging.INFO)
    # Modeling speaks once for each predictor, and errors are printed by the command line.
    terminal.addFilter(
        lambda record: (
            record.name.startswith("giou_rcnn")
            and not record.name.startswith("giou_rcnn.modeling")
            and record.levelno < logging.ERROR
        )
    )
    loggers = [logging.getLogger(name) for name in _SOURCES]
    before = [(logger.handlers, logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers = [log.waiting, terminal] if is_main else [log.waiting]
        logger.setLevel(logging.DEBUG if logger.name == "giou_rcnn" else logging.INFO)
        logger.propagate = False
    logging.captureWarnings(True)
    try:
        yield log
    except Exception as error:
        if not isinstance(error, UserError | OSError):
            log.record_fault()
        if is_main or not isinstance(error, UserError):  # every process gets the same refusal
            loggers[0].exception("The job failed")
        raise
    finally:
        logging.captureWarnings(False)
        for logger, (handlers, level, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)
        log.close()
