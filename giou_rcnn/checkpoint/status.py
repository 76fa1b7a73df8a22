"""status.json, which says how a run's latest job ended. One that was killed still says "running"."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import msgspec

from giou_rcnn.checkpoint.run_folder import RunFolder
from giou_rcnn.errors import OUR_FAULT, Diverged, UserError
from giou_rcnn.files import as_text, write_json
from giou_rcnn.signals import Stopped


class Status(msgspec.Struct, frozen=True):
    state: Literal["running", "stopped", "diverged", "failed", "finished"]
    message: str = ""


def read_status(folder: RunFolder) -> Status | None:
    """None for a run that has not started."""
    if not folder.status.exists():
        return _status_before_the_file(folder)
    try:
        return msgspec.json.decode(folder.status.read_bytes(), type=Status)
    except msgspec.DecodeError as error:
        raise UserError(
            f"{folder.status} is damaged: {error}. Delete it, which loses nothing else."
        ) from None


def _status_before_the_file(folder: RunFolder) -> Status | None:
    """The migration for folders of release 4cb9b70, which recorded a divergence only in its logs."""
    if folder.results.exists():
        return Status("finished")
    logs = [path for path in (folder.log, folder.path / "console.txt") if path.exists()]
    for log in logs:
        if found := re.search(r"Training diverged at .*", log.read_text("utf-8", "replace")):
            return Status("diverged", found[0])
    return Status("stopped") if logs else None


@contextmanager
def recording_status(folder: RunFolder, rank: int) -> Iterator[None]:
    """On every process, since one may diverge alone, and the others then see only a lost connection."""

    def write(status: Status) -> None:
        write_json(own := folder.path / f".status-{rank}.json", status)
        own.replace(folder.status)

    if rank == 0:
        write(Status("running"))
    try:
        yield
    except BaseException as error:
        with suppress(OSError):  # a full disk must not hide the error
            if isinstance(error, Diverged) and folder.config.exists():  # another machine may not have it
                write(Status("diverged", as_text(error)))
            elif rank == 0 and read_status(folder) == Status("running"):
                write(Status("stopped") if isinstance(error, Stopped) else Status("failed", _describe(error)))
        raise
    if rank == 0:
        write(Status("finished"))


def _describe(error: BaseException) -> str:
    return as_text(error if isinstance(error, UserError | OSError) else f"{error!r}. {OUR_FAULT}")
