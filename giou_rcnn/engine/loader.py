"""Make batches ahead of time in worker processes, and report their failures plainly."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader

from giou_rcnn.engine.stopping import STOP_SIGNALS
from giou_rcnn.errors import UserError

SHARED_MEMORY_ADVICE = (
    "The data loader ran out of shared memory: /dev/shm is too small. Give Docker --shm-size=8g "
    "(or --ipc=host), or set DATALOADER.NUM_WORKERS 0."
)


class _Packed(torch.utils.data.Dataset):
    """Moves a batch to shared memory itself. Left to the queue's thread, a failure would hang the loader."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __getitem__(self, key: int) -> bytes:
        try:
            batch = self._batches[key]
        except UserError as error:
            batch = error  # raised here, it would arrive wrapped in a traceback
        return bytes(ForkingPickler.dumps(batch))


def _start_worker(_: int) -> None:
    # Terminals and schedulers signal every process, but the trainer must finish its step and save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGKILL)  # type: ignore[attr-defined]


def _unpack(message: bytes) -> Any:
    batch = ForkingPickler.loads(message)
    if isinstance(batch, UserError):
        raise batch
    return batch


@contextmanager
def load(batches: Any, keys: Sequence[int], workers: int) -> Iterator[Iterator[Any]]:
    """Give an iterator over `batches[key]` for each key, in order."""
    workers = min(workers, len(keys))
    if not workers:
        yield (batches[key] for key in keys)
        return
    # Forked workers share the data set and import nothing. A spawned rank would otherwise spawn its own.
    options: dict[str, Any] = {"worker_init_fn": _start_worker, "multiprocessing_context": "fork"}
    messages = iter(DataLoader(_Packed(batches), None, sampler=keys, num_workers=workers, **options))
    try:
        yield map(_unpack, messages)
    except RuntimeError as error:
        if "shared memory" in str(error):
            raise UserError(SHARED_MEMORY_ADVICE) from error
        raise
    finally:
        messages._shutdown_workers()  # type: ignore[attr-defined]
        for worker in messages._workers:  # type: ignore[attr-defined]
            worker.kill()  # a busy one ignores the SIGTERM that would end it
