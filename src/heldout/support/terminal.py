"""Progress on standard error, and text that is safe to print."""

import logging
import os
import re
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from heldout.support.errors import log

if TYPE_CHECKING:
    from rich.progress import Progress

SizedT = TypeVar("SizedT", bound=Sized)

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BEFORE_BAR = 0.5
_SECONDS_BETWEEN_DRAWINGS = 0.25
_SECONDS_BETWEEN_LINES = 15


def printable(text: str) -> str:
    """Return `text` with escapes in place of control characters, which a terminal would obey."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def heldout_command(*arguments: str | Path, directory: str | None = None) -> str:
    """Return a command line that starts heldout the same way as this process was started.

    It first changes to `directory`, if that is not the current one.
    """
    program = os.environ.get("HELDOUT_COMMAND", "heldout")  # run.sh sets it to its own path
    words = list(map(str, arguments))
    if directory is None or Path(directory) == Path.cwd():
        return shlex.join([program, *words])
    program = str(Path(program).absolute()) if os.sep in program else program
    return f"(cd {shlex.quote(directory)} && {shlex.join([program, *words])})"


class ProgressMeter:
    """Shows rich's progress bar on a terminal, and an occasional line in a log.

    A short job shows nothing, and does not import rich. While one bar is on the screen, other
    meters, such as those of the job's parts, stay silent.
    """

    def __init__(self, label: str, total: int | None, done: int = 0) -> None:
        self.label, self.total, self.done = label, total, done
        self.note = ""
        self._on_terminal = sys.stderr.isatty()
        self._bar: Progress | None = None
        wait = _SECONDS_BEFORE_BAR if self._on_terminal else _SECONDS_BETWEEN_LINES
        self._due = time.monotonic() + wait

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def advance(self, amount: int = 1) -> None:
        self.done += amount
        now = time.monotonic()
        if now < self._due or not log.isEnabledFor(logging.INFO):
            return
        if not self._on_terminal:
            self._due = now + _SECONDS_BETWEEN_LINES
            share = f"{min(1, self.done / self.total):.0%}" if self.total else f"{self.done:,}"
            log.info("%s", f"{self.label}: {share} {self.note}".rstrip())
        elif self._bar or not _is_bar_on_screen():
            self._due = now + _SECONDS_BETWEEN_DRAWINGS
            self._bar = bar = self._bar or _start_bar(self.label, self.done)
            [task] = bar.task_ids
            bar.update(task, total=self.total, completed=self.done, note=self.note, refresh=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def _start_bar(label: str, done: int) -> "Progress":
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    bar = Progress(
        *Progress.get_default_columns(),
        TextColumn("{task.fields[note]}", markup=False),
        console=Console(file=sys.stderr),
        auto_refresh=False,  # a drawing thread would take time from the work
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task(label, total=None, completed=done, note="")
    bar.start()
    return bar


def _is_bar_on_screen() -> bool:
    # While rich draws a bar, it replaces sys.stderr with a proxy that prints above the bar.
    return type(sys.stderr).__module__ == "rich.file_proxy"


def metered(items: Iterable[SizedT], label: str, total: int | None) -> Iterator[SizedT]:
    """Pass `items` through, counting their lengths toward `total`."""
    with ProgressMeter(label, total) as meter:
        for item in items:
            yield item
            meter.advance(len(item))


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        # sys.stderr is looked up each time, since a progress bar replaces it while it is drawn.
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def set_up_logging() -> None:
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.INFO)


@contextmanager
def logger_restored(logger: logging.Logger) -> Iterator[logging.Logger]:
    """Restore the logger's handlers, level and propagation on leaving the block."""
    handlers, propagate, level = logger.handlers[:], logger.propagate, logger.level
    try:
        yield logger
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


@contextmanager
def silenced() -> Iterator[None]:
    """Show no messages. Disabling the logger would also keep the cache from saving its warnings."""
    with logger_restored(log):
        log.handlers, log.propagate = [logging.NullHandler()], False
        yield
