"""The one way to claim an output: lock it, and touch only what a record says that we wrote.

The record is a hidden file in the output's folder, with a line of JSON for each name.
"""

import fcntl
import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from giou_rcnn.errors import UserError
from giou_rcnn.files import atomic_write

logger = logging.getLogger(__name__)

RECORD = ".giou-rcnn-outputs"
UNFINISHED = ""  # in place of a hash, for what its command may still change


class Record:
    """What one command has written in one folder."""

    def __init__(self, folder: Path, command: str) -> None:
        self.folder, self._command = folder, command

    def entries(self) -> dict[str, str]:
        """Each name, with the hash of its content if one was noted."""
        path, found = self.folder / RECORD, {}
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with suppress(ValueError):  # a kill may cut a line short
                command, name, content = json.loads(line)
                if command == self._command:
                    found[name] = content
        return found

    def add(self, names: Iterable[str], content: str = UNFINISHED) -> None:
        lines = "".join(f"\n{json.dumps([self._command, name, content])}" for name in names)
        with (self.folder / RECORD).open("a") as stream:
            stream.write(lines)

    def foreign(self, names: Iterable[str]) -> list[Path]:
        """Those that exist, and that this command did not write or someone has changed since."""
        entries, present = self.entries(), (name for name in names if os.path.lexists(self.folder / name))
        paths = ((self.folder / name, entries.get(name)) for name in present)
        return [
            path
            for path, known in paths
            if known is None or (known != UNFINISHED and known != _hash_of(path))
        ]

    def refuse_foreign(self, names: Iterable[str]) -> None:
        for path in self.foreign(names)[:1]:
            raise UserError(
                f"{path} exists, and is not an earlier output of `{self._command}`. "
                "Choose another place, or delete it."
            )

    def claim(self, names: Sequence[str]) -> None:
        """Before writing them, so that an interrupted command can be repeated."""
        self.refuse_foreign(names)
        known = self.entries()
        self.add(name for name in names if known.get(name) != UNFINISHED)

    def forget(self) -> None:
        """When the earlier job is gone, and files with its names are therefore someone else's."""
        if earlier := self.entries():
            self.add(earlier, "forgotten")

    def finish(self, name: str) -> None:
        self.add([name], _hash_of(self.folder / name))

    def write(self, name: str, content: bytes) -> None:
        self.add([name], hashlib.sha256(content).hexdigest())  # first, in case of a kill
        with atomic_write(self.folder / name) as stream:
            stream.write(content)


def _hash_of(path: Path) -> str:
    if not path.is_file():
        return "not a file"
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other jobs out of a folder. A POSIX lock dies with its process, and forks do not inherit it."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise UserError(f"Another job is running in {folder}. Choose another folder.") from error
        except OSError as error:  # some network file systems have no locks
            logger.warning("Cannot lock %s (%s): take care to start no second job there", folder, error)
        yield


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """For single files, many of which may go to one folder. The folder itself is the lock."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # as on NFS
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device() or path == Path("/dev/stdout")


def check_output_file(path: Path, command: str, inputs: Iterable[str | Path] = ()) -> None:
    """Refuse now what `output_file` would refuse after all the work."""
    if _is_stream(path):
        return
    path = path.resolve()
    if any(path == Path(each).resolve() for each in inputs):
        raise UserError(f"{path} would overwrite an input")
    Record(path.parent, command).refuse_foreign([path.name])


@contextmanager
def output_file(path: Path, command: str) -> Iterator[BinaryIO]:
    """Write a file whole or not at all. It may replace only this command's own, unchanged output."""
    if _is_stream(path):
        with path.open("ab") as stream:
            yield stream
        return
    path = path.resolve()  # a link stays a link
    record = Record(path.parent, command)
    with _taking_turns(path.parent):
        record.refuse_foreign([path.name])
        with atomic_write(path) as stream:
            yield stream
        record.finish(path.name)
