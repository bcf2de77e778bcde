"""From the `scheduler` settings to a scheduler: a shipped shape, or any class by its `_target_`."""

import inspect
import math
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import lightning
from lightning.pytorch.callbacks import Timer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from heldout.support.errors import require
from heldout.training.config import instantiate
from heldout.training.config.optimizer import OptimizerSettings, SchedulerSettings
from heldout.training.distributed.collectives import Ranks

_NEEDS_AN_END = (
    "The scheduler needs to know where training ends. Give the Trainer max_steps or max_epochs"
)


class MovingEnd(lightning.Callback):
    """A callback that moves the Trainer's last step. The shipped schedules follow it."""

    ends: list[list[int]]  # pairs: from this step on, training is to end at that one

    def end_at(self, step: int) -> int:
        return next(end for since, end in reversed(self.ends) if since <= step)


@dataclass(frozen=True)
class Length:
    """Of training."""

    steps: int | None
    steps_per_epoch: int
    clock: Callable[[], tuple[float, float]] | None  # the time used, and the time allowed
    moving: MovingEnd | None = None


@dataclass(frozen=True)
class Schedule:
    scheduler: LRScheduler
    interval: str
    recipe: dict[str, Any]  # all that its rates depend on

    @property
    def follows_validation(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    def for_lightning(self) -> dict[str, Any]:
        config = {"scheduler": self.scheduler, "interval": self.interval}
        # Lightning would step it once an epoch, and not in the first epoch after a resume.
        never = {"interval": "epoch", "monitor": "val_loss", "frequency": sys.maxsize}
        return config | never if self.follows_validation else config

    def wind_to(self, step: int, epoch: int) -> None:
        if not self.follows_validation:
            with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
                for _ in range(step if self.interval == "step" else epoch):
                    self.scheduler.step()


def rate_factor(kind: str, step: int, done: float, end: float, rates: OptimizerSettings) -> float:
    """The share of the peak rate. `done` and `end` are both in steps, or both in seconds."""
    warming = (step + 1) / (rates.warmup_steps + 1)
    if kind == "linear":
        decaying = (end - done) / max(1.0, rates.decay_share * end)
    else:
        decaying = (1 + math.cos(math.pi * min(1.0, done / end))) / 2 if kind == "cosine" else 1.0
    return max(0.0, min(1.0, warming, decaying))


def make_schedule(
    optimizer: Optimizer,
    section: Mapping[str, Any],
    rates: OptimizerSettings,
    length: Length,
) -> Schedule:
    total_steps, clock = length.steps, length.clock
    if "_target_" in section:
        arguments = dict(section)
        interval = arguments.pop("interval", "step")
        require(interval in ("step", "epoch"), "scheduler.interval must be step or epoch.")
        if interval == "epoch" and total_steps:  # in the scheduler's own steps
            total_steps = math.ceil(total_steps / length.steps_per_epoch)
        arguments = _completed(arguments, rates, total_steps)
        return Schedule(_build(optimizer, arguments), interval, arguments | {"interval": interval})
    kind = SchedulerSettings.of(section).kind
    require(total_steps or clock or kind == "constant", f"{_NEEDS_AN_END}, or max_time.")

    def factor(step: int) -> float:
        steps = length.moving.end_at(step) if length.moving else total_steps
        done, end = clock() if clock and not steps else (step, steps or 1)
        return rate_factor(kind, step, done, end, rates)

    return Schedule(LambdaLR(optimizer, factor), "step", {"kind": kind, "steps": total_steps})


def length_of(trainer: lightning.Trainer) -> Length:
    trainer.fit_loop.setup_data()
    steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    steps = trainer.estimated_stepping_batches
    moving = (each for each in trainer.callbacks if isinstance(each, MovingEnd))  # type: ignore[attr-defined]
    known = int(steps) if 0 < steps < math.inf else None
    return Length(known, max(1, steps_per_epoch), _clock(trainer), next(moving, None))


def timer_of(trainer: lightning.Trainer) -> Timer | None:
    timers = (each for each in trainer.callbacks if isinstance(each, Timer))  # type: ignore[attr-defined]
    return next((each for each in timers if each.time_remaining() is not None), None)


def _clock(trainer: lightning.Trainer) -> Callable[[], tuple[float, float]] | None:
    if (timer := timer_of(trainer)) is None:
        return None

    def clock() -> tuple[float, float]:
        allowed = round(1000 * (timer.time_elapsed() + (timer.time_remaining() or 0)))
        # Ranks must all take one rate, or their weights drift apart.
        used, allowed = Ranks(trainer.world_size).highest(int(1000 * timer.time_elapsed()), allowed)
        return used, max(1, allowed)

    return clock


def _completed(
    section: Mapping[str, Any], rates: OptimizerSettings, total_steps: int | None
) -> dict[str, Any]:
    """With the numbers that only the job knows."""
    wanted = inspect.signature(instantiate.class_of(section, "scheduler", LRScheduler)).parameters
    known = {"warmup_steps": rates.warmup_steps, "decay_share": rates.decay_share}
    offered = known if "epochs" in section else known | {"total_steps": "total_steps"}
    arguments: dict[str, Any] = {key: value for key, value in offered.items() if key in wanted}
    arguments |= section
    for key, value in arguments.items():
        if value == "total_steps":
            require(total_steps, f"{_NEEDS_AN_END}.")
            arguments[key] = total_steps
        elif key == "schedulers":  # SequentialLR and ChainedScheduler
            arguments[key] = [_completed(each, rates, total_steps) for each in value]
    return arguments


def _build(optimizer: Optimizer, section: Mapping[str, Any]) -> LRScheduler:
    own = {key: value for key, value in section.items() if key != "schedulers"}
    inner = [_build(optimizer, each) for each in section.get("schedulers", ())]
    nested = {"schedulers": inner} if inner else {}
    return instantiate.build(own, "scheduler", LRScheduler, optimizer=optimizer, **nested)
