"""The numbers that a run records as it goes: metrics.json, TensorBoard events and the progress line."""

import json
import logging
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from detectron2.utils.events import EventStorage
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from giou_rcnn.files import atomic_write

logger = logging.getLogger(__name__)

_SLOW_STEPS = 10  # the first ones compile kernels, and say little about the pace


def _mean(values: list[Any]) -> float:
    tensors = [value.reshape(()) for value in values if torch.is_tensor(value)]
    numbers = [value for value in values if not torch.is_tensor(value)]
    return float(sum(numbers + (torch.stack(tensors).tolist() if tensors else [])) / len(values))


class MeanStorage(EventStorage):
    """Keeps what the model logs on its device until it is asked for: stock's stalls a GPU for each number."""

    def __init__(self, start_iter: int = 0) -> None:
        super().__init__(start_iter)
        self._values: dict[str, list[Any]] = defaultdict(list)

    def put_scalar(
        self, name: str, value: Any, smoothing_hint: bool = True, cur_iter: int | None = None
    ) -> None:
        self._values[self._current_prefix + name].append(value.detach() if torch.is_tensor(value) else value)

    def take_means(self) -> dict[str, float]:
        means = {name: _mean(values) for name, values in self._values.items()}
        self._values.clear()
        return means

    def take_images(self) -> list[tuple[str, Any, int]]:
        images = self._vis_data
        self.clear_images()
        return images


def read_metrics(path: Path) -> list[dict[str, float]]:
    """The rows of metrics.json, less one that a kill cut short."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


class History:
    """Rows are numbered as in stock, by the last iteration that they cover, counted from 0."""

    def __init__(self, path: Path, steps_done: int, max_steps: int) -> None:
        # Rows past the checkpoint describe steps that will be taken again.
        self.earlier_rows = [row for row in read_metrics(path) if row["iteration"] < steps_done]
        with atomic_write(path) as stream:
            stream.writelines(json.dumps(row).encode() + b"\n" for row in self.earlier_rows)
        self._path = path
        self._events = SummaryWriter(str(path.parent), purge_step=steps_done or None)
        self._bar = tqdm(desc="Training", initial=steps_done, total=max_steps, unit="step", disable=None)
        self._max_steps, self._has_forecast = max_steps, False
        self._counted, self._untimed, self._started = 0, 0, time.perf_counter()

    def count_step(self) -> None:
        self._bar.update()
        self._counted += 1
        if self._counted == _SLOW_STEPS:
            self._untimed, self._started = _SLOW_STEPS, time.perf_counter()

    def add_row(self, steps: int, values: dict[str, float]) -> None:
        with self._path.open("a") as stream:
            stream.write(json.dumps({"iteration": steps - 1} | values) + "\n")
        for name, value in values.items():
            self._events.add_scalar(name, value, steps - 1)

    def add_training_row(self, steps: int, storage: MeanStorage) -> None:
        means = storage.take_means()
        self.add_row(steps, means)
        for name, image, iteration in storage.take_images():
            self._events.add_image(name, image, iteration)

        summary = f"loss {means['total_loss']:.3f}"
        if overlaps := [value for name, value in means.items() if name.endswith("fg_iou")]:
            summary += f"  foreground IoU {overlaps[-1]:.3f}"
        self._bar.set_postfix_str(summary)
        timed = self._counted - self._untimed
        pace = (time.perf_counter() - self._started) / timed if timed else means["time"]
        if not self._has_forecast and steps < self._max_steps:
            logger.info(
                "Expected time: %s more, and then the scoring",
                tqdm.format_interval(pace * (self._max_steps - steps)),
            )
            self._has_forecast = True
        logger.log(
            logging.INFO if self._bar.disable else logging.DEBUG,
            f"step {steps}/{self._max_steps}  {summary}  lr {means['lr']:.2g}  {means['time']:.2f} s/step  "
            f"{tqdm.format_interval(pace * (self._max_steps - steps))} left",
        )

    def close(self) -> None:
        self._bar.close()
        self._events.close()
