"""The signals that stop a job."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from heldout.support.errors import Stopped

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")


def stop_signals() -> list[signal.Signals]:
    """Return the signals to handle. Only the main thread may handle any."""
    is_main = threading.current_thread() is threading.main_thread()
    return [getattr(signal, name) for name in _NAMES if is_main and hasattr(signal, name)]


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """Raise `Stopped` as soon as a signal arrives. Use it where there is no checkpoint to save."""

    def stop(number: int, frame: Any) -> None:
        raise Stopped(number)

    with ExitStack() as stack:
        for number in stop_signals():
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, stop))
        yield
