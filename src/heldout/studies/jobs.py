"""One training job of a study, and what a launcher has to offer to run it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from heldout.runs.folder import Run
from heldout.training.config.settings import Settings

DIVERGED = "diverged"


@dataclass(frozen=True)
class StudyJob:
    name: str
    overrides: list[str]
    run: Run
    # In a trial of a new value, an error such as a failed matrix decomposition is that value's
    # fault, since the same arm has trained with another. It makes a bad trial, as divergence does.
    tries_new_value: bool = False

    @property
    def failure(self) -> str | None:
        """Why this job gave no loss: DIVERGED, or an error's message. It is not run again."""
        return self.run.meta().get("failure") if self.run.exists else None

    @property
    def is_done(self) -> bool:
        return self.run.finished or self.failure is not None

    @property
    def loss(self) -> float:
        loss = self.run.summary()["validation"]["loss"] if self.run.finished else None
        return math.inf if loss is None else float(loss)


class Launcher(Protocol):
    """cli/launcher.py implements this with Hydra."""

    @property
    def is_local(self) -> bool:
        """Whether jobs run in this process."""

    def settings(self, overrides: Sequence[str]) -> Settings:
        """Return the settings that a job with these overrides would have."""

    def launch(self, jobs: Sequence[StudyJob], report: Callable[[StudyJob], None]) -> None:
        """Run the jobs until all are done, and call `report` as each one ends."""
