"""How far a study is and how long it has left: a bar on a terminal, and lines in a log."""

import sys
import time
from collections.abc import Iterable, Sequence

from tqdm import tqdm

from giou_rcnn.study.runs import Run

_READ_SECONDS = 2
_LINE_SECONDS = 60


class Progress:
    def __init__(self, runs: Sequence[Run], unfinished: Iterable[Run]) -> None:
        self._runs, self._run_steps = len(runs), runs[0].plan.steps
        self._steps_left = {run.name: self._run_steps - run.steps_done() for run in unfinished}
        self._running: list[Run] = []
        self._steps_taken = 0  # not those of earlier sittings, nor those that a divergence spared
        self._began = self._last_read = self._last_line = time.monotonic()
        self._bar = tqdm(total=self._runs * self._run_steps, bar_format="|{bar:20}| {desc}", disable=None)
        if done := self._runs - len(self._steps_left):
            self._say(f"Keeping {done} of {self._runs} runs from before.")

    def started(self, run: Run) -> None:
        self._running.append(run)
        self._say(f"{run.name}: {'resumed' if run.folder.is_used() else 'started'}")

    def ended(self, run: Run) -> None:
        self._read()
        self._running.remove(run)
        del self._steps_left[run.name]
        outcome = run.divergence() or ("finished" if run.status() == "finished" else "failed")
        self._say(f"{run.name}: {outcome}. {self._summary()}")

    def refresh(self) -> None:
        if time.monotonic() - self._last_read < _READ_SECONDS:
            return
        self._read()
        if not self._bar.disable:
            self._bar.n = self._bar.total - sum(self._steps_left.values())
            self._bar.set_description_str(self._summary())
        elif time.monotonic() - self._last_line >= _LINE_SECONDS:
            self._say(self._summary())

    def close(self) -> None:
        self._bar.leave = False
        self._bar.close()

    def _read(self) -> None:
        self._last_read = time.monotonic()
        for run in self._running:
            left = self._run_steps - run.steps_done()
            self._steps_taken += max(self._steps_left[run.name] - left, 0)
            self._steps_left[run.name] = left

    def _summary(self) -> str:
        left = sum(self._steps_left.values())
        share = 1 - left / (self._runs * self._run_steps)
        text = f"{self._runs - len(self._steps_left)} of {self._runs} runs, {share:.0%} of the steps"
        if left and self._steps_taken:
            pace = (time.monotonic() - self._began) / self._steps_taken
            text += f", about {tqdm.format_interval(pace * left)} left"
        return text

    def _say(self, line: str) -> None:
        self._last_line = time.monotonic()
        tqdm.write(line, file=sys.stderr)
