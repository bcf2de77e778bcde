"""When `heldout train` validates, and when it stops for lack of gain."""

import sys
from typing import Any

import lightning

from heldout.support.errors import log
from heldout.training import describe, schedules
from heldout.training.callbacks.recorder import Recorder, is_fitting
from heldout.training.config import EarlyStopping


class ValidationSchedule(lightning.Callback):
    """Validates every `interval` optimizer steps, or that share of an epoch, and the last step.

    Lightning counts batches, rounds a share down so that it misses the end of the epoch, and
    leaves the last step out.
    """

    def __init__(self, interval: int | float) -> None:
        self._interval = interval

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        unit = describe.steps_per_epoch(trainer) if isinstance(self._interval, float) else 1
        self._steps, self._last = max(1, self._interval * unit), schedules.total_steps_of(trainer)
        self._step = -1
        self.on_train_batch_end(trainer)  # a run may resume with one due

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        step, stepped = trainer.global_step, trainer.global_step != self._step
        due = step in (round(round(step / self._steps) * self._steps), self._last)
        trainer.val_check_batch = 1 if step and stepped and due else sys.maxsize
        self._step = step


class Patience(lightning.Callback):
    """Has no state but the history, so a run can resume with another patience."""

    def __init__(self, settings: EarlyStopping, recorder: Recorder) -> None:
        self._settings, self._recorder = settings, recorder

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        lowest, waited = float("inf"), 0
        for row in self._recorder.history:
            improved = row["val_loss"] < lowest - self._settings.min_delta
            lowest, waited = (row["val_loss"], 0) if improved else (lowest, waited + 1)
        patience = self._settings.patience
        if patience is not None and waited >= patience and not trainer.should_stop:
            log.info("Stopping early: no gain in %d validations.", patience)
            trainer.should_stop = True

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if is_fitting(trainer):
            self.on_fit_start(trainer, pl_module)
