"""The time that `budget.minutes` allows, including the time used before a run was resumed."""

import time

from heldout.runs.folder import Run
from heldout.training.config.saved import resumed_run
from heldout.training.config.settings import Settings


class TimeBudget:
    def __init__(self, settings: Settings) -> None:
        self.allowed_seconds = 60 * (settings.length.minutes or 0)
        resumed = resumed_run(settings.out, settings.resume)
        used_earlier: float = resumed.meta().get("seconds", 0) if resumed else 0
        self._started = settings.invocation.started - used_earlier
        self._run: Run | None = None

    def seconds_used(self) -> float:
        return time.monotonic() - self._started

    def seconds_left(self) -> float:
        return self.allowed_seconds - self.seconds_used()

    def record_in(self, run: Run) -> None:
        """Save the time used in this run's meta.json, now and at each later `save`."""
        self._run = run
        self.save()

    def save(self) -> None:
        if self._run is not None:
            self._run.update_meta(seconds=round(self.seconds_used(), 1))
