"""Trains inside a user's own process, and leaves that process as it was."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton

from heldout.cli import hydra_app
from heldout.support.errors import HeldoutError, Stopped, log
from heldout.support.machine import EMBEDDED
from heldout.support.terminal import logger_restored, set_up_logging


def train(arguments: list[str]) -> Path | None:
    try:
        with in_callers_process():
            return hydra_app.run("train", arguments)
    except SystemExit as end:  # Hydra's way to end: after --help, a wrong flag or a failed sweep
        if end.code:
            raise HeldoutError("Training failed, for the reason printed above.") from None
        return None


@contextmanager
def in_callers_process() -> Iterator[None]:
    state = Singleton.get_state()  # the caller may be a Hydra application too
    shared = {kind: each for kind, each in state["instances"].items() if kind is ConfigStore}
    try:
        with (
            logger_restored(log),
            warnings.catch_warnings(),
            patch.dict(os.environ),
            patch.object(sys, "excepthook", sys.excepthook),  # W&B sets its own
            ExitStack() as stack,
        ):
            set_up_logging()
            stack.callback(EMBEDDED.reset, EMBEDDED.set(True))
            stack.callback(Singleton.set_state, state)
            Singleton.set_state(state | {"instances": shared})
            if threading.current_thread() is threading.main_thread():
                # Lightning leaves it ignored after a Ctrl-C. It puts the other handlers back.
                stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
            yield
    except Stopped as stop:  # the checkpoint is saved, and the signal now does what it would have
        signal.raise_signal(stop.signal_number)
        raise KeyboardInterrupt from None
