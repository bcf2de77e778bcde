"""The `heldout` command: it starts the chosen command, and turns errors into exit statuses."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TextIO

from heldout.support.errors import (
    HeldoutError,
    Stopped,
    is_out_of_gpu_memory,
    is_out_of_host_memory,
    log,
)
from heldout.support.terminal import set_up_logging

_HYDRA_COMMANDS = ("train", "demo", "data")


def main() -> NoReturn:
    command = sys.argv[1] if sys.argv[1:] else None
    _handle_broken_pipes(only_prints=command in ("score", "generate", "chat"))
    if command not in (*_HYDRA_COMMANDS, "study"):
        # Imports and rows make many objects and little garbage, so frequent collections, and the
        # last one at exit, would take a fifth of a quick command's time.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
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
    except _StdoutClosed:
        return 0
    except (MemoryError, RuntimeError) as error:
        on_gpu = is_out_of_gpu_memory(error)
        if not (on_gpu or is_out_of_host_memory(error)):
            raise
        log.error("%s", _out_of_memory_message(arguments, error, on_gpu))
        return 2
    except OSError as error:
        if error.strerror is None:
            raise
        log.error(
            "%s: %s.\nCheck the path, its permissions and the free space. Nothing saved is lost.",
            *(error.filename or "A file could not be read or written", error.strerror),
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


def _out_of_memory_message(arguments: list[str], error: Exception, on_gpu: bool) -> str:
    """Return a message whose advice names only options that this command has."""
    from heldout.runs.loading import WHILE_LOADING

    is_loading = WHILE_LOADING in getattr(error, "__notes__", ())
    command, adapts = arguments[0], "--adapt" in arguments
    fixes = ["stop other programs that use " + ("the GPU" if on_gpu else "much memory")]
    if command in ("train", "demo"):
        fixes += ["train a smaller model", *(["use trainer=cpu"] if on_gpu else ["use less text"])]
    elif on_gpu:
        fixes.append("use --device cpu")
    else:
        fixes.append("raise this job's memory limit")
    if is_loading and command not in ("train", "demo", "mix"):
        fixes.append("use a smaller model")
    elif command in ("eval", "score"):
        fixes += ["leave out --adapt"] if adapts else []
        fixes += ["use a shorter --window"] if on_gpu else ["score the text in smaller parts"]
        if not on_gpu and any(each.startswith(("--batch-size", "--window")) for each in arguments):
            fixes.append("lower --batch-size or --window")
    elif command in ("generate", "next", "chat"):
        fixes.append("give a shorter prompt")
    elif command == "mix":
        fixes.append("mix fewer runs")
    return (
        f"The {'GPU' if on_gpu else 'machine'} ran out of memory"
        f"{' for the weights' if is_loading else ''}. Nothing saved is lost.\n"
        f"You can {', '.join(fixes[:-1])}, or {fixes[-1]}."
    )


class _StdoutClosed(BaseException):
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
                raise _StdoutClosed from None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _handle_broken_pipes(only_prints: bool) -> None:
    """Make failed writes to standard error, and a broken pipe on standard output, harmless.

    If the command `only_prints`, a broken pipe on standard output ends it instead.
    """
    out, error = (each or open(os.devnull, "w") for each in (sys.stdout, sys.stderr))  # noqa: SIM115
    sys.stdout = _GuardedStream(out, BrokenPipeError, only_prints)
    sys.stderr = _GuardedStream(error, OSError, ends_command=False)
