"""Run a job on several processes, started here from the stock flags or by torchrun."""

import functools
import logging
import os
import re
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.queues import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.utils import comm

from giou_rcnn.errors import UserError
from giou_rcnn.signals import Stopped, on_stop_signal

STEP_TIMEOUT = timedelta(minutes=30)  # stock's
# The main process may download or score for hours. Gloo notices a dead one by its closed connection.
MAIN_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class Cluster:
    processes: int = 1  # on each machine
    machines: int = 1
    machine_rank: int = 0
    url: str = "auto"


@functools.cache
def _patient_group(world: Any) -> Any:
    """On the host, where NCCL's watchdog does not end a long wait. Every process must make it at once."""
    return dist.new_group(backend="gloo", timeout=MAIN_TIMEOUT)


def on_main[T](function: Callable[[], T]) -> T:
    """Call on the main process only, and give every process its result or its refusal."""
    if comm.get_world_size() == 1:
        return function()
    outcome: list[Any] = [None]
    if comm.is_main_process():
        try:
            outcome[0] = function()
        except (UserError, OSError) as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, group=_patient_group(dist.group.WORLD))
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def wait_for_main() -> None:
    on_main(lambda: None)


def launch[T](job: Callable[[], T], device: str, cluster: Cluster) -> T:
    """Run `job`, which must be picklable, on every process. If one fails, so does this."""
    if cluster.processes < 1 or not 0 <= cluster.machine_rank < cluster.machines:
        raise UserError("--num-gpus must be 1 or more, and --machine-rank from 0 to --num-machines less one")
    if "LOCAL_WORLD_SIZE" in os.environ:
        if cluster.processes * cluster.machines > 1:
            raise UserError("torchrun has started the processes: leave out --num-gpus and --num-machines")
        here, everywhere, rank = (
            int(os.environ[name]) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE", "RANK")
        )
        return _run_in_group(
            job, device, Cluster(here, everywhere // here, rank // here, "env://"), rank % here
        )
    return job() if cluster.processes * cluster.machines == 1 else _spawn(job, device, cluster)


def _run_in_group(job: Callable[[], Any], device: str, cluster: Cluster, local_rank: int) -> Any:
    here = cluster.processes
    if on_gpu := device.startswith("cuda"):
        if here > torch.cuda.device_count():
            raise UserError(
                f"{here} processes need as many GPUs; this machine has {torch.cuda.device_count()}"
            )
        if device != "cuda":
            raise UserError(
                f"Each process takes its own GPU: choose them with CUDA_VISIBLE_DEVICES, not {device}"
            )
        torch.cuda.set_device(local_rank)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        init_method=cluster.url,
        world_size=cluster.machines * here,
        rank=cluster.machine_rank * here + local_rank,
        timeout=STEP_TIMEOUT,
    )
    # Both connect now, so that a network that gloo cannot use shows before any training is done.
    _patient_group(dist.group.WORLD)
    comm._get_global_gloo_group()
    groups = [dist.new_group(list(range(m * here, (m + 1) * here))) for m in range(cluster.machines)]
    comm._LOCAL_PROCESS_GROUP = groups[cluster.machine_rank]
    try:
        result = job()
    except RuntimeError as error:
        if isinstance(error, dist.DistNetworkError) or re.search(
            r"gloo/transport|remote process exited|Connection (closed|reset)", str(error)
        ):
            raise UserError("Another process of this job has died. Add --resume to go on.") from error
        raise
    dist.destroy_process_group()
    return result


def _child(
    local_rank: int,
    job: Callable[[], Any],
    device: str,
    cluster: Cluster,
    errors: SimpleQueue,
    results: SimpleQueue,
) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // cluster.processes, 1))
    try:
        results.put(_run_in_group(job, device, cluster, local_rank))
    except (UserError, OSError, Stopped) as error:
        errors.put(error)  # the parent says it once
        raise SystemExit(1) from error
    except Exception as error:
        # Queued before this process ends, and so before the others find it dead.
        errors.put(RuntimeError(f"Process {local_rank} failed:\n{traceback.format_exc()}"))
        raise SystemExit(1) from error


def _spawn(job: Callable[[], Any], device: str, cluster: Cluster) -> Any:
    if cluster.url == "auto":
        if cluster.machines > 1:
            raise UserError("Several machines need --dist-url tcp://HOST:PORT, with machine 0 as the host")
        with socket.create_server(("127.0.0.1", 0)) as free:
            cluster = Cluster(cluster.processes, url=f"tcp://127.0.0.1:{free.getsockname()[1]}")
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    errors, results = (mp.get_context("spawn").SimpleQueue() for _ in range(2))
    children = mp.spawn(_child, (job, device, cluster, errors, results), cluster.processes, join=False)

    def forward(signal_number: int) -> None:
        for pid in children.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)

    try:
        with on_stop_signal(forward):
            while not children.join(grace_period=5):
                pass
    except mp.ProcessExitedException as error:
        raise (UserError(f"{error}. Add --resume to go on.") if errors.empty() else errors.get()) from error
    return results.get()
