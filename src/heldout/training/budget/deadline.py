"""The callback that moves the last step of training, so that it ends when the time is up."""

import sys
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import lightning

from heldout.training.budget.time_budget import TimeBudget
from heldout.training.distributed.collectives import Collectives
from heldout.training.optim import schedules
from heldout.training.resume import loop

_SPEED_CHECKS = 40  # over the whole run
_TOLERANCE = 0.02  # the last step moves only if it is off by this fraction


@dataclass(frozen=True)
class Overhead:
    """The time that a run needs apart from its training steps."""

    reserved_seconds: float = 0.0  # to be left over when training ends
    # The cost of scoring, measured in training steps: for each step taken, and once at the end.
    validation_per_step: float = 0.0
    final_scoring: float = 0.0

    def steps_within(self, seconds: float, seconds_per_step: float) -> int:
        steps = (seconds - self.reserved_seconds) / seconds_per_step - self.final_scoring
        return int(steps / (1 + self.validation_per_step))


class Deadline(schedules.MovingEnd):
    """Measures the speed of training, and adjusts `max_steps` to end within the time budget.

    With no `time_budget`, it replays the `ends` of an earlier run, however long that takes.
    """

    state_key = "Pace"  # its key in saved checkpoints

    def __init__(
        self,
        ends: list[list[int]],
        time_budget: TimeBudget | None = None,
        overhead: Overhead | None = None,
    ) -> None:
        self.ends, self.time_budget, self._overhead = [*ends], time_budget, overhead or Overhead()
        # The step and the training time at each of the latest checks.
        self._checks: deque[tuple[int, float]] = deque(maxlen=_SPEED_CHECKS // 4)
        self._next_check, self._seconds_validating = 0, 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"ends": self.ends}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.ends = [*state_dict["ends"]]

    def save_time_used(self) -> None:
        if self.time_budget:
            self.time_budget.save()

    def on_save_checkpoint(self, *_: Any) -> None:
        self.save_time_used()

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._step_limit = schedules.fit_length(trainer).steps or sys.maxsize
        loop.set_max_steps(trainer, min(self._step_limit, self.ends[-1][1]))

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._next_check = trainer.global_step + 2  # the first steps are slow

    def on_validation_start(self, *_: Any) -> None:
        self._seconds_validating -= time.monotonic()

    def on_validation_end(self, *_: Any) -> None:
        self._seconds_validating += time.monotonic()

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        step, end = trainer.global_step, trainer.max_steps
        if self.time_budget is None or not self._next_check <= step < end:
            return
        now = time.monotonic() - self._seconds_validating
        self._checks.append((step, now))
        self._next_check = step + max(3, min(step, end // _SPEED_CHECKS))
        first_step, first_time = self._checks[0]
        if step == first_step:
            return
        seconds_per_step = (now - first_time) / (step - first_step)
        affordable = self._overhead.steps_within(self.time_budget.seconds_left(), seconds_per_step)
        new_end = min(self._step_limit, step + max(2, affordable))
        # Every rank follows the clock of the first.
        [new_end] = Collectives(trainer.world_size).max(new_end if trainer.is_global_zero else 0)
        if abs(new_end - end) > _TOLERANCE * end or end < new_end == self._step_limit:
            self.ends.append([step + 1, new_end])  # the next step's learning rate is set already
            loop.set_max_steps(trainer, new_end)
