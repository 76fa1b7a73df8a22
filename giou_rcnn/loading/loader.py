"""Make batches ahead of time, bring them to the device, and report the workers' failures plainly."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader

from giou_rcnn.errors import UserError
from giou_rcnn.loading.parcel import Parcel, pack, unpack
from giou_rcnn.signals import STOP_SIGNALS
from giou_rcnn.threads import map_ahead

# Augmentation draws from NumPy's global generator, so two loaders' threads must take turns.
_one_batch_at_a_time = threading.Lock()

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
            return bytes(ForkingPickler.dumps(pack(self._batches[key])))
        except UserError as error:
            return bytes(ForkingPickler.dumps(error))  # raised here, it would arrive wrapped in a traceback


def _start_worker(_: int) -> None:
    # Terminals and schedulers signal every process, but the trainer must finish its step and save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGKILL)  # type: ignore[attr-defined]


def _receive(message: bytes) -> Parcel:
    content = ForkingPickler.loads(message)
    if isinstance(content, UserError):
        raise content
    return content


@contextmanager
def _from_workers(batches: Any, keys: Sequence[int], workers: int) -> Iterator[Iterator[Parcel]]:
    # Forked workers share the data set and import nothing. A spawned rank would otherwise spawn its own.
    options: dict[str, Any] = {"worker_init_fn": _start_worker, "multiprocessing_context": "fork"}
    messages = iter(DataLoader(_Packed(batches), None, sampler=keys, num_workers=workers, **options))
    try:
        yield map(_receive, messages)
    except RuntimeError as error:
        if "shared memory" in str(error):
            raise UserError(SHARED_MEMORY_ADVICE) from error
        raise
    finally:
        messages._shutdown_workers()  # type: ignore[attr-defined]
        for worker in messages._workers:  # type: ignore[attr-defined]
            worker.kill()  # a busy one ignores the SIGTERM that would end it


def _made_here(batches: Any, key: int) -> Parcel:
    with _one_batch_at_a_time:
        return pack(batches[key])


def _pinning(parcels: Iterator[Parcel], device: torch.device) -> Callable[[int], Parcel]:
    index = torch.cuda.current_device() if device.index is None else device.index

    def pin_next(_: int) -> Parcel:
        torch.cuda.set_device(index)  # a new thread starts on GPU 0, and would take memory there
        outline, memory = next(parcels)
        return Parcel(outline, memory.pin_memory())

    return pin_next


@contextmanager
def load(batches: Any, keys: Sequence[int], workers: int, device: str = "cpu") -> Iterator[Iterator[Any]]:
    """Give an iterator over `batches[key]` for each key, in order, with its tensors on `device`.

    For a GPU, a thread fetches and pins each batch while the caller works on the one before.
    """
    place, workers = torch.device(device), min(workers, len(keys))
    with ExitStack() as stack:
        parcels: Iterator[Parcel] = (_made_here(batches, key) for key in keys)
        if workers:
            parcels = stack.enter_context(_from_workers(batches, keys, workers))
        if place.type == "cuda":
            parcels = stack.enter_context(closing(map_ahead(_pinning(parcels, place), keys, ahead=1)))
        yield (unpack(parcel, place) for parcel in parcels)
