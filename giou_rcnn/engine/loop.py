"""The training loop: when to record, save, evaluate and stop."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm

from giou_rcnn.checkpoint.file import write_checkpoint
from giou_rcnn.checkpoint.run_folder import RunFolder, read_whole
from giou_rcnn.config.checks import blaming_settings
from giou_rcnn.engine.distributed import on_main
from giou_rcnn.engine.history import History
from giou_rcnn.engine.trainer import Trainer
from giou_rcnn.engine.validation import Results, evaluate_all, in_stock_shape
from giou_rcnn.loading.job_data import JobData
from giou_rcnn.loading.loader import load
from giou_rcnn.metrics.tables import main_table
from giou_rcnn.signals import Stopped, on_stop_signal, stop_now

logger = logging.getLogger(__name__)

ROW_PERIOD = 20


def _falls_on(steps: int, period: int) -> bool:
    return period > 0 and steps > 0 and steps % period == 0


def _best_threshold(results: dict[str, Results]) -> float | None:
    diagnosis = next(iter(results.values()), {}).get("diagnosis")
    return diagnosis["best_threshold"] if diagnosis else None


class TrainingLoop:
    """Every process runs this; only the main one writes."""

    def __init__(self, trainer: Trainer, data: JobData, folder: RunFolder) -> None:
        self._trainer, self._cfg, self._data, self._folder = trainer, trainer.cfg, data, folder
        self._last_step = self._cfg.SOLVER.MAX_ITER
        self._evaluation_period = self._cfg.TEST.EVAL_PERIOD if data.test else 0
        self._stop_signal = 0
        self._history = (
            History(folder.metrics, trainer.steps, self._last_step) if comm.is_main_process() else None
        )

    def run(self) -> dict[str, Results]:
        """Train to the end, and return the final weights' results by data set."""
        try:
            with closing(self._history) if self._history else nullcontext():
                self._train()
                results = self._evaluate(self._folder.path)
                on_main(lambda: self._store_threshold(results))
                return results
        except Stopped:
            logger.info("Stopped and saved after step %d. Add --resume to go on.", self._trainer.steps)
            raise

    def _train(self) -> None:
        trainer = self._trainer
        remaining = range(trainer.steps, self._last_step)
        workers, device = self._cfg.DATALOADER.NUM_WORKERS, self._cfg.MODEL.DEVICE
        with load(trainer.batches, remaining, workers, device) as batches:
            while trainer.steps < self._last_step:
                if _falls_on(trainer.steps, self._evaluation_period) and not on_main(self._was_evaluated):
                    self._evaluate(None)
                self._train_to_next_evaluation(batches)
        if not remaining and not on_main(self._folder.final.exists):  # MAX_ITER was lowered to this step
            self._save(self._folder.final)
        on_main(lambda: self._folder.last.unlink(missing_ok=True))

    def _train_to_next_evaluation(self, batches: Iterator[Any]) -> None:
        """Ends with everything saved, so a signal during the evaluation may end the process at once."""
        trainer = self._trainer
        with on_stop_signal(self._note_signal), trainer.storage:
            pause = False
            trainer.restart_clock()
            while not pause:
                with blaming_settings("take the first step") if not trainer.steps else nullcontext():
                    stop_signal = trainer.step(next(batches), self._stop_signal)
                steps = trainer.steps
                finished = steps == self._last_step
                pause = finished or bool(stop_signal) or _falls_on(steps, self._evaluation_period)
                periodic = _falls_on(steps, self._cfg.SOLVER.CHECKPOINT_PERIOD)
                self._record(write_row=pause or periodic or _falls_on(steps, ROW_PERIOD))
                if pause or periodic:
                    trainer.check_health()
                    folder = self._folder
                    if periodic and not finished:
                        on_main(partial(folder.record.add, [folder.periodic(steps).name]))
                    self._save(
                        folder.final if finished else folder.periodic(steps) if periodic else folder.last
                    )
                    self._prune(least=0 if finished else 1)
                    trainer.restart_clock()
            stop_signal = max(comm.all_gather(self._stop_signal))
        if stop_signal:
            stop_now(stop_signal)

    def _note_signal(self, number: int) -> None:
        self._stop_signal = number

    def _record(self, write_row: bool) -> None:
        if write_row:
            self._trainer.read_losses()
        if self._history:
            self._history.count_step()
            if write_row:
                self._history.add_training_row(self._trainer.steps, self._trainer.storage)
        elif write_row:
            self._trainer.storage.take_means()
            self._trainer.storage.take_images()

    def _save(self, path: Path) -> None:
        checkpoint = dataclasses.replace(
            self._trainer.snapshot(), data_digest=self._data.digest, images_digest=self._data.images_digest
        )
        on_main(lambda: write_checkpoint(path, checkpoint))

    def _store_threshold(self, results: dict[str, Results]) -> None:
        """The final weights were saved before they were scored. A run that had ended stays as it is."""
        if (threshold := _best_threshold(results)) is None or self._folder.results.exists():
            return
        if final := read_whole(self._folder.final):
            write_checkpoint(self._folder.final, dataclasses.replace(final, min_score=threshold))

    def _prune(self, least: int) -> None:
        if (keep := self._cfg.GIOU.KEEP_CHECKPOINTS) >= 0:
            on_main(lambda: self._folder.prune(max(keep, least)))

    def _was_evaluated(self) -> bool:
        assert self._history
        rows = self._history.earlier_rows
        return any(row["iteration"] == self._trainer.steps - 1 and "total_loss" not in row for row in rows)

    def _evaluate(self, output: Path | None) -> dict[str, Results]:
        trainer, periodic = self._trainer, self._evaluation_period > 0
        trainer.share_statistics()
        results = evaluate_all(self._cfg, trainer.model, self._data.test, output, with_loss=periodic)
        on_main(lambda: self._record_evaluation(results, periodic))
        return results

    def _record_evaluation(self, results: dict[str, Results], keep_best: bool) -> None:
        assert self._history
        first = next(iter(results.values()), {})
        if keep_best and math.isfinite(score := first.get(main_table(first), {}).get("AP", math.nan)):
            # The file holds its own score, so the two cannot part ways when a run is killed.
            best = self._folder.best
            earlier = read_whole(best)
            improved = earlier is None or score > (earlier.score or 0)
            if improved:
                write_checkpoint(
                    best,
                    dataclasses.replace(
                        self._trainer.snapshot(),
                        optimizer=None,
                        score=score,
                        min_score=_best_threshold(results),
                    ),
                )
            loss = (
                f"  validation loss {first['validation']['total_loss']:.3f}" if "validation" in first else ""
            )
            logger.info("step %d  box AP %.1f%s%s", self._trainer.steps, score, loss, "  (best)" * improved)
        tables = {name: own | {"diagnosis": None} for name, own in results.items()}
        scalars = flatten_results_dict(in_stock_shape(tables))
        row = {
            name: value
            for name, value in scalars.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }
        if row and not self._was_evaluated():
            self._history.add_row(self._trainer.steps, row)
