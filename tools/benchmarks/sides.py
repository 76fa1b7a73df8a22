"""Run each side of the training benchmark in a process of its own, a few steps at a time.

They cannot share one: giou_rcnn tunes the whole process's allocator, and peak memory is the process's.
"""

import dataclasses
import logging
import multiprocessing
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from detectron2.config import CfgNode

Steps = Generator[None, None, None]

_steps: Steps  # of the side that this process runs


def _start(side: Callable[..., Steps], cfg: CfgNode, *args: Any) -> None:
    global _steps
    logging.disable(logging.WARNING)
    _steps = side(cfg, *args)
    next(_steps)


def _advance(steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        next(_steps)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _peak_megabytes() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**20
    # Not getrusage, whose peak a process inherits from its parent.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10


def _stop() -> None:
    _steps.close()


@dataclasses.dataclass
class Side:
    process: ProcessPoolExecutor
    start_up: float = 0
    first_step: float = 0

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        result = self.process.submit(function, *args).result()
        time.sleep(0.25)  # OpenMP's idle threads spin for 0.2 s, which would slow the other side
        return result

    def seconds(self, steps: int) -> float:
        return self.call(_advance, steps)

    def peak_megabytes(self) -> float:
        return self.call(_peak_megabytes)


@contextmanager
def started(
    side: Callable[..., Steps],
    cfg: CfgNode,
    *args: Any,
    environment: Mapping[str, str] = os.environ,
    before_imports: Callable[[], None] | None = None,
) -> Iterator[Side]:
    """A fresh process that has built its side and taken one step."""
    start = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), before_imports) as process:
        with mock.patch.dict(os.environ, environment):
            process.submit(_start, side, cfg, *args).result()
        running = Side(process, start_up=time.perf_counter() - start)
        running.first_step = running.seconds(1)
        yield running
        running.call(_stop)


Starting = AbstractContextManager[Side]


def take_turns(running: Sequence[Any], turns: int, steps: int) -> list[float]:
    """Each side's mean seconds per step."""
    times = [[side.seconds(steps) for side in running] for _ in range(turns)]
    return [sum(own) / (turns * steps) for own in zip(*times, strict=True)]


@contextmanager
def saving(model: torch.nn.Module, path: Path | None) -> Iterator[None]:
    """When the side is stopped, which is off the clock."""
    try:
        yield
    finally:
        if path:
            torch.save({"model": model.state_dict()}, path)
