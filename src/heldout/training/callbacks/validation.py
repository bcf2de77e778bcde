"""When `heldout train` validates, and when it stops for lack of gain."""

import sys
import time
from typing import Any

import lightning
from lightning.pytorch.callbacks import Timer

from heldout.support.errors import log
from heldout.training.callbacks.recorder import Recorder, is_fitting
from heldout.training.config.settings import EarlyStopping
from heldout.training.distributed.collectives import Ranks
from heldout.training.optim import schedules


class ValidationSchedule(lightning.Callback):
    """Validates after some optimizer steps, a share of an epoch or a time; and the last step.

    Lightning counts batches, rounds a share down so that it misses the end of the epoch, lets
    each rank go by its own clock, and leaves the last step out.
    """

    def __init__(self, interval: int | float | str | dict[str, int]) -> None:
        self._interval = interval
        self._seconds = (
            Timer(interval).time_remaining() if isinstance(interval, str | dict) else None
        )

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._length, self._step = schedules.length_of(trainer), -1
        self.on_validation_end()
        self.on_train_batch_end(trainer)  # a run may resume with one due

    def on_validation_end(self, *_: Any) -> None:
        self._validated_at = time.monotonic()

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        step, stepped = trainer.global_step, trainer.global_step != self._step
        end = trainer.max_steps if self._length.moving else self._length.steps
        due = step and stepped and (step == end or self._ends_interval(trainer))
        trainer.val_check_batch, self._step = 1 if due else sys.maxsize, step

    def _ends_interval(self, trainer: lightning.Trainer) -> bool:
        if isinstance(self._interval, str | dict):
            late = time.monotonic() - self._validated_at >= (self._seconds or 0)
            return bool(Ranks(trainer.world_size).highest(late)[0])
        unit = self._length.steps_per_epoch if isinstance(self._interval, float) else 1
        steps, step, moving = (
            max(1, self._interval * unit),
            trainer.global_step,
            self._length.moving,
        )
        if moving and moving.end_at(step) - step < steps / 2:  # the last one is about to follow
            return False
        return step == round(round(step / steps) * steps)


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
