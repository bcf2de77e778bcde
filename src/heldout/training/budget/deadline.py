"""Moves the last step of training, so that it ends when the time is up."""

import sys
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import lightning

from heldout.training.budget.clock import Clock
from heldout.training.distributed.collectives import Ranks
from heldout.training.optim import schedules

_LOOKS = 40  # at the clock, over the length of a run
_TOLERANCE = 0.02


@dataclass(frozen=True)
class Allowance:
    clock: Clock
    spare_seconds: float  # to leave on the clock
    # What scoring costs, as a number of training steps: for each one, and once at the end.
    validation_share: float
    closing_steps: float

    def steps(self, seconds: float, seconds_per_step: float) -> int:
        return int((seconds / seconds_per_step - self.closing_steps) / (1 + self.validation_share))


class Pace(schedules.MovingEnd):
    """With no allowance, it repeats a run that had these `ends`, whatever the time."""

    def __init__(self, ends: list[list[int]], allowance: Allowance | None = None) -> None:
        self.ends, self.allowance = [*ends], allowance
        self._looks: deque[tuple[int, float]] = deque(maxlen=_LOOKS // 4)  # steps, and their time
        self._next_look, self._validating = 0, 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"ends": self.ends}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.ends = [*state_dict["ends"]]

    def on_save_checkpoint(self, *_: Any) -> None:
        if self.allowance:
            self.allowance.clock.save()

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._limit = schedules.length_of(trainer).steps or sys.maxsize
        self._aim(trainer)

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._next_look = trainer.global_step + 2  # the first steps are slow

    def on_validation_start(self, *_: Any) -> None:
        self._validating -= time.monotonic()

    def on_validation_end(self, *_: Any) -> None:
        self._validating += time.monotonic()

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        step, end, allowance = trainer.global_step, trainer.max_steps, self.allowance
        if allowance is None or not self._next_look <= step < end:
            return
        self._looks.append((step, time.monotonic() - self._validating))
        (first_step, first_time), now = self._looks[0], self._looks[-1][1]
        self._next_look = step + max(3, min(step, end // _LOOKS))
        if step == first_step:
            return
        left = allowance.clock.left() - allowance.spare_seconds
        affordable = allowance.steps(left, (now - first_time) / (step - first_step))
        aim = min(self._limit, step + max(2, affordable))
        [aim] = Ranks(trainer.world_size).highest(aim if trainer.is_global_zero else 0)
        if abs(aim - end) > _TOLERANCE * end or end < aim == self._limit:
            self.ends.append([step + 1, aim])  # the rate for this step has been set already
            self._aim(trainer)

    def _aim(self, trainer: lightning.Trainer) -> None:
        trainer.fit_loop.epoch_loop.max_steps = min(self._limit, self.ends[-1][1])
