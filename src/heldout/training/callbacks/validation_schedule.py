"""Decides when `heldout train` validates."""

import time
from typing import Any

import lightning
from lightning.pytorch.callbacks import Timer

from heldout.training.distributed.collectives import Collectives
from heldout.training.optim import schedules
from heldout.training.resume import loop


class ValidationSchedule(lightning.Callback):
    """Validates at an interval of optimizer steps, epochs or time, and after the last step.

    Lightning's own schedule counts batches, rounds a fraction of an epoch down so that it misses
    the epoch's end, lets each rank go by its own clock, and leaves out the last step.
    """

    def __init__(self, interval: int | float | str | dict[str, int]) -> None:
        self._interval = interval
        self._seconds = (
            Timer(interval).time_remaining() if isinstance(interval, str | dict) else None
        )

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._length, self._last_step = schedules.fit_length(trainer), -1
        self._validated_at = time.monotonic()
        self.on_train_batch_end(trainer)  # a run may resume with a validation due

    def on_validation_end(self, *_: Any) -> None:
        self._validated_at = time.monotonic()

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        step, has_stepped = trainer.global_step, trainer.global_step != self._last_step
        end = trainer.max_steps if self._length.moving_end else self._length.steps
        is_due = step > 0 and has_stepped and (step == end or self._ends_interval(trainer))
        loop.validate_after_this_batch(trainer, is_due)
        self._last_step = step

    def _ends_interval(self, trainer: lightning.Trainer) -> bool:
        if isinstance(self._interval, str | dict):
            is_late = time.monotonic() - self._validated_at >= (self._seconds or 0)
            return bool(Collectives(trainer.world_size).max(is_late)[0])
        unit = self._length.steps_per_epoch if isinstance(self._interval, float) else 1
        interval, step = max(1, self._interval * unit), trainer.global_step
        moving_end = self._length.moving_end
        if moving_end and moving_end.end_at(step) - step < interval / 2:
            return False  # the validation after the last step is about to follow
        return step == round(round(step / interval) * interval)
