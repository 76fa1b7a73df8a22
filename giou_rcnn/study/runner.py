"""Carry out a study's runs as child processes, spread over the devices present."""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import torch

from giou_rcnn.errors import UserError
from giou_rcnn.signals import Stopped, on_stop_signal
from giou_rcnn.study.progress import Progress
from giou_rcnn.study.runs import Run

Slot = dict[str, str]  # the environment variables that give a run its share of the machine

_POLL_SECONDS = 0.2


def divide_machine(device: str, jobs: int | None, gpus_per_run: int) -> list[Slot]:
    """One slot for each run that goes at once: by default, as many as the GPUs can take."""
    if jobs is not None and jobs < 1:
        raise UserError(f"--jobs must be 1 or more, not {jobs}")
    shares: list[Slot] = [{}]
    if device == "cuda":
        count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
        if gpus_per_run > count:
            raise UserError(f"--num-gpus {gpus_per_run} needs as many GPUs; this machine has {count}")
        starts = range(0, count - gpus_per_run + 1, gpus_per_run)
        shares = [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[at : at + gpus_per_run])} for at in starts]
    jobs = jobs or len(shares)
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // (jobs * gpus_per_run), 1))}
    return [shares[job % len(shares)] | (threads if jobs > 1 else {}) for job in range(jobs)]


@dataclass
class _Active:
    run: Run
    slot: Slot
    commands: list[list[str]]
    process: subprocess.Popen[bytes] | None = None

    def start_next(self) -> None:
        self.run.folder.path.mkdir(parents=True, exist_ok=True)
        with self.run.console.open("wb") as console:
            self.process = subprocess.Popen(
                self.commands.pop(0),
                env=os.environ | self.slot,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=subprocess.STDOUT,
            )

    def exit_status(self) -> int | None:
        return self.process.poll() if self.process else 0


def carry_out(runs: Sequence[Run], slots: Sequence[Slot]) -> list[str]:
    """Finish the unfinished runs, and return a message for each that failed. Divergence is no failure."""
    waiting, free = deque(run for run in runs if run.status() == "unfinished"), deque(slots)
    active: list[_Active] = []
    failures: list[str] = []
    signals: list[int] = []
    with closing(Progress(runs, waiting)) as progress, on_stop_signal(signals.append):
        try:
            while (waiting or active) and not signals:
                while waiting and free:
                    run = waiting.popleft()
                    active.append(_Active(run, free.popleft(), run.remaining_commands()))
                    progress.started(run)
                for job in list(active):
                    status = job.exit_status()
                    if status is None or signals:
                        continue
                    if status == 0 and job.commands:
                        job.start_next()
                        continue
                    active.remove(job)
                    free.append(job.slot)
                    progress.ended(job.run)
                    if job.run.status() == "unfinished":
                        message, refused = _failure(job.run, status)
                        failures.append(message)
                        if refused:  # the others would be refused for the same reason
                            waiting.clear()
                progress.refresh()
                time.sleep(_POLL_SECONDS)
        finally:
            _stop([job.process for job in active if job.process], signals)
    if signals:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        raise Stopped(128 + signals[0])
    return failures


def _stop(processes: list[subprocess.Popen[bytes]], signals: list[int]) -> None:
    """Ask the runs to save and end, and wait for them, so that none outlives the study."""
    for process in processes:
        if signals:
            process.send_signal(signals[0])
        else:
            process.terminate()
    for process in processes:
        process.wait()


def _failure(run: Run, status: int) -> tuple[str, bool]:
    """What went wrong, and whether the train command refused its input rather than crashed."""
    output = "\n" + run.console.read_text("utf-8", "replace").strip()
    _, refused, reason = output.rpartition("\nerror: ")
    if refused and status == UserError.exit_status:
        return f"{run.name}: {reason}", True
    last_line = output.rpartition("\n")[2]
    return f"{run.name} ended with status {status}; see {run.console}. Its last line: {last_line}", False
