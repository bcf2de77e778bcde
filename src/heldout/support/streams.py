"""Handles broken pipes on the standard streams, as after `| head` or a closed terminal."""

import os
import sys
from collections.abc import Callable
from typing import Any, TextIO


class StdoutClosed(BaseException):
    """Nobody reads the results any more, and the command has no other purpose."""


class _GuardedStream:
    """Wraps a stream, and redirects it to the null device once a write raises `failure`."""

    def __init__(self, stream: TextIO, failure: type[OSError], ends_command: bool) -> None:
        self._stream, self._failure, self._ends_command = stream, failure, ends_command

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except self._failure:
            # Replacing the descriptor also covers child processes, C code and the last flush.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if self._ends_command:
                raise StdoutClosed from None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def handle_broken_pipes(only_prints: bool) -> None:
    """Make failed writes to standard error, and a broken pipe on standard output, harmless.

    If the command `only_prints`, a broken pipe on standard output ends it instead.
    """
    out, error = (each or open(os.devnull, "w") for each in (sys.stdout, sys.stderr))  # noqa: SIM115
    sys.stdout = _GuardedStream(out, BrokenPipeError, only_prints)
    sys.stderr = _GuardedStream(error, OSError, ends_command=False)
