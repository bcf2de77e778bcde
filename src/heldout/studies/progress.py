"""Reports each finished job of a study on standard error, with the time that is left."""

import math
import time
from collections.abc import Sequence

from heldout.studies.jobs import DIVERGED, StudyJob
from heldout.support.errors import log


class StudyProgress:
    def __init__(self, least: int, most: int) -> None:
        self.planned = least  # it grows when the grid is widened
        self._done = self._made = 0  # the runs that an earlier command left are done, and not made
        self._started = time.monotonic()
        if least == most:
            log.info("This study makes %d runs.", least)
        else:
            log.info("This study makes at least %d runs, and at most %d.", least, most)

    def skip(self, jobs: Sequence[StudyJob]) -> None:
        self._done += len(jobs)

    def report(self, job: StudyJob) -> None:
        self._done, self._made = self._done + 1, self._made + 1
        outcome = f"loss {job.loss:.4f}"
        if job.failure:
            outcome = DIVERGED if job.failure == DIVERGED else f"failed with {job.failure}"
        seconds = (time.monotonic() - self._started) / self._made * (self.planned - self._done)
        left = f" (about {_duration(seconds)} left)" if self._done < self.planned else ""
        log.info("[%d/%d] %s: %s%s", self._done, self.planned, job.name, outcome, left)

    def finish(self) -> None:
        if reused := self._done - self._made:
            log.info("%d of %d runs were finished already, and were reused.", reused, self._done)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{round(seconds / 60)} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} h"
