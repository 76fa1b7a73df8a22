"""Turn SIGTERM and Ctrl-C into a request that training honours between steps."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(SystemExit):
    """The job ends early, with nothing unsaved and with the shell's exit status for the signal."""


def stop_now(signal_number: int) -> NoReturn:
    raise Stopped(128 + signal_number)


@contextmanager
def on_stop_signal(handle: Callable[[int], Any]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # no signal arrives there
        yield
        return
    previous = [signal.signal(number, lambda received, _: handle(received)) for number in STOP_SIGNALS]
    try:
        yield
    finally:
        for number, handler in zip(STOP_SIGNALS, previous, strict=True):
            signal.signal(number, handler)
