"""Video files, a frame at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from giou_rcnn.data import limits
from giou_rcnn.errors import UserError

VIDEO_SUFFIXES = ("mp4", "m4v", "mov", "avi", "mkv", "webm", "mpg", "mpeg", "wmv", "mts", "flv", "3gp", "ogv")
# Not playlists, which could name other files or addresses, whatever the file is called.
_CONTAINERS = "mov,avi,matroska,mpeg,mpegvideo,mpegts,asf,flv,ogg,h264,hevc"
_TICK = Fraction(1, 90_000)
_USUAL_RATE = 25


def is_video(path: Path) -> bool:
    return path.suffix[1:].lower() in VIDEO_SUFFIXES


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import av

    try:
        with av.open(path.absolute(), container_options={"format_whitelist": _CONTAINERS}) as container:
            if (stream := container.streams.best("video")) is None:
                raise UserError(f"{path}: has no picture.")
            yield stream
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"{path}: cannot be read as a video: {error.strerror}") from None


def _duration(stream: Any) -> float:
    """In seconds, as the file states it, or 0. Matroska has a track's in a tag."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if stated := re.fullmatch(r"(\d+):(\d+):([\d.]+)", stream.metadata.get("DURATION", "")):
        return 3600 * int(stated[1]) + 60 * int(stated[2]) + float(stated[3]) - _start(stream)
    return 0


def _start(stream: Any) -> float:
    return float((stream.start_time or 0) * stream.time_base)


def count_frames(path: Path) -> int:
    """Roughly, for showing progress."""
    with _opened(path) as stream:
        return stream.frames or round(_duration(stream) * (stream.guessed_rate or _USUAL_RATE))


def read_frames(path: Path) -> Iterator[tuple[float, NDArray[np.uint8]]]:
    """Seconds from the start, and RGB pixels turned upright as a player would show them."""
    with _opened(path) as stream:
        if stream.codec_context.width * stream.codec_context.height > limits.MAX_PIXELS:
            raise UserError(f"{path}: is over the limit of {limits.MAX_PIXELS:,} pixels.")
        period, seconds, end = 1 / float(stream.guessed_rate or _USUAL_RATE), -1.0, 0.0
        for frame in stream.container.decode(stream):
            stamped = -1 if frame.time is None else frame.time - _start(stream)
            seconds = stamped if stamped > max(seconds, -period) else end
            end = seconds + (float(frame.duration * frame.time_base) if frame.duration else period)
            yield max(seconds, 0), np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
        if not end:
            raise UserError(f"{path}: has no frames.")
        if end < _duration(stream) - max(3 * period, 0.5):
            raise UserError(f"{path}: is cut short, at {end:.1f} of {_duration(stream):.1f} seconds.")


class VideoWriter:
    """H.264 in MP4, without sound. Frames keep their times, and get the first one's size."""

    def __init__(self, file: BinaryIO, size: tuple[int, int]) -> None:
        import av

        self._container = av.open(file, "w", "mp4")
        self._stream = self._container.add_stream("libx264", options={"preset": "superfast", "crf": "21"})
        codec = self._stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in size)  # it needs even ones
        codec.pix_fmt, codec.time_base = "yuv420p", _TICK
        self._ticks, self._gap = -1, 1

    def add(self, seconds: float, picture: Image.Image) -> None:
        import av

        frame = av.VideoFrame.from_ndarray(np.asarray(picture), format="rgb24")
        self._gap = max(round(seconds / _TICK) - self._ticks, 1)
        self._ticks += self._gap
        frame.pts, frame.time_base = self._ticks, _TICK
        self._encode(frame)

    def _encode(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._gap  # only the last frame's is used, which would else have none
            self._container.mux(packet)

    def close(self) -> None:
        self._encode(None)
        self._container.close()
