"""Writes that leave either the old file or the whole new one, whenever the process dies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    # A fixed name, so that the next attempt reclaims what a killed one left.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def as_json(value: Any, indent: int = 2) -> bytes:
    """Standard JSON, in which NaN becomes null. An indent of 0 gives one line."""
    encoded = msgspec.json.encode(value)
    return (msgspec.json.format(encoded, indent=indent) if indent else encoded) + b"\n"


def write_json(path: Path, value: Any, indent: int = 2) -> None:
    with atomic_write(path) as stream:
        stream.write(as_json(value, indent))


def as_text(value: object) -> str:
    """A file's name may hold bytes that are not UTF-8, which JSON cannot."""
    return os.fsencode(str(value)).decode(errors="backslashreplace")
