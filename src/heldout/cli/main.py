"""The `heldout` command: it starts the chosen command, and turns errors into exit statuses."""

import atexit
import gc
import os
import signal
import sys
from typing import Any, NoReturn, TextIO

from heldout.support import errors
from heldout.support.errors import HeldoutError, Stopped, log
from heldout.support.terminal import set_up_logging

_HYDRA_COMMANDS = ("train", "demo", "data")
_ONLY_PRINTING = ("score", "generate", "chat")


def main() -> NoReturn:
    command = sys.argv[1] if sys.argv[1:] else None
    # A job goes on when nobody reads its output, unless printing is all that it does.
    sys.stderr = _Unbreakable(sys.stderr, OSError)
    if command not in _ONLY_PRINTING or sys.stdout is None:
        sys.stdout = _Unbreakable(sys.stdout, BrokenPipeError)
    if command not in (*_HYDRA_COMMANDS, "study", "try"):
        # Imports and rows make many objects and little garbage, so frequent collections, and the
        # last one at exit, would take a fifth of a quick command's time.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # it would search every package
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Run a command and return its exit code. An error that the user can mend gives 2."""
    set_up_logging()
    for stream in (sys.stdout, sys.stderr):  # a narrow locale must not crash the last line
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        _dispatch(arguments)
        sys.stdout.flush()
    except HeldoutError as error:
        log.error("%s", error)
        return 2
    except Stopped as stop:
        name = signal.Signals(stop.signal_number).name
        saved = "" if stop.step is None else f", with a checkpoint at step {stop.step}"
        log.warning("Stopped by %s%s.", name, saved)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (MemoryError, RuntimeError) as error:
        if errors.is_out_of_gpu_memory(error):
            device, fix = "GPU", "the CPU (--device cpu, or trainer=cpu)"
        elif errors.is_out_of_host_memory(error):
            device, fix = "machine", "less text at once"
        else:
            raise
        log.error("The %s ran out of memory. Use a smaller model or batch, or %s.", device, fix)
        return 2
    except OSError as error:
        if isinstance(error, BrokenPipeError) and arguments[0] in _ONLY_PRINTING:
            _discard_output(sys.stdout)
            return 0
        if error.strerror is None:
            raise
        name = error.filename or "A file could not be read or written"
        log.error(
            "%s: %s.\nCheck the path, its permissions and the free space.", name, error.strerror
        )
        return 2
    return 0


def _dispatch(arguments: list[str]) -> None:
    """Import only the side that parses this command: Hydra, or cyclopts."""
    if arguments and arguments[0] in _HYDRA_COMMANDS:
        from heldout.cli import hydra_app

        hydra_app.run(arguments[0], arguments[1:])
    else:
        from heldout.cli import commands

        commands.run(arguments)


class _Unbreakable:
    """Wraps a stream, and discards its output once a write has raised `failure`."""

    def __init__(self, stream: TextIO | None, failure: type[OSError]) -> None:
        self._stream, self._failure = stream or open(os.devnull, "w"), failure  # noqa: SIM115

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except self._failure:
            _discard_output(self._stream)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except self._failure:
            _discard_output(self._stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _discard_output(stream: TextIO) -> None:
    # Replacing the descriptor also covers child processes, C code and the last flush.
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
