"""The time that `budget.minutes` allows, counted over every start of a run."""

import time
from dataclasses import dataclass

from heldout.runs.folder import Run


@dataclass
class Clock:
    allowed: float  # seconds
    started: float  # by time.monotonic, and moved back by the time that earlier starts used
    run: Run | None = None  # which keeps the count, on the rank that writes

    def used(self) -> float:
        return time.monotonic() - self.started

    def left(self) -> float:
        return self.allowed - self.used()

    def keep_in(self, run: Run) -> None:
        self.run, self.started = run, self.started - run.meta().get("seconds", 0)

    def save(self) -> None:
        if self.run is not None:
            self.run.update_meta(seconds=round(self.used(), 1))
