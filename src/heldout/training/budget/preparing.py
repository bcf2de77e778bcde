"""Warns early when reading and tokenizing a large text is going to use up a time budget."""

from collections.abc import Iterator
from contextlib import contextmanager

from heldout.support import terminal
from heldout.support.errors import log
from heldout.training.budget.time_budget import TimeBudget
from heldout.training.config.settings import Settings


@contextmanager
def warning_if_slow(settings: Settings) -> Iterator[None]:
    """Warn once if a pass over the text, at its pace so far, needs over half of the time left."""
    time_budget, has_warned = TimeBudget(settings), False

    def check(label: str, needed: float) -> None:
        nonlocal has_warned
        left = time_budget.seconds_left()
        if has_warned or not settings.length.follows_clock or needed < left / 2:
            return
        has_warned = True
        log.warning(
            "budget.minutes=%g %s. %s will take about %.0f s more, and %.0f s are left. The result "
            "is cached, so the next run on this text starts at once. To prepare a text outside the "
            "budget, run `heldout data` with the same data and tokenizer settings first.",
            settings.length.minutes,
            "cannot hold" if needed > left else "leaves little time for training",
            *(label, needed, max(0, left)),
        )

    with terminal.forecasting(check):
        yield
