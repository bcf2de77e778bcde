"""Learning-rate schedules: linear, cosine and constant, or any class that a `_target_` names."""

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
from heldout.training.distributed.collectives import Collectives
from heldout.training.resume import loop

_NEEDS_AN_END = (
    "The scheduler needs to know where training ends. Give the Trainer max_steps or max_epochs"
)


class MovingEnd(lightning.Callback):
    """A callback that changes `max_steps` during a fit. The built-in schedules decay towards it."""

    ends: list[list[int]]  # [from_step, max_steps] pairs, one for each change

    def end_at(self, step: int) -> int:
        return next(end for since, end in reversed(self.ends) if since <= step)


@dataclass(frozen=True)
class FitLength:
    """The length of a Trainer's fit, in optimizer steps or in time."""

    steps: int | None
    steps_per_epoch: int
    clock: Callable[[], tuple[float, float]] | None  # returns the milliseconds used and allowed
    moving_end: MovingEnd | None = None


@dataclass(frozen=True)
class Schedule:
    scheduler: Any  # an LRScheduler
    interval: str
    settings: dict[str, Any]  # all that its learning rates depend on

    @property
    def follows_validation(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    def for_lightning(self) -> dict[str, Any]:
        config = {"scheduler": self.scheduler, "interval": self.interval}
        # The module steps ReduceLROnPlateau after each validation, so Lightning never should.
        never = {"interval": "epoch", "monitor": "val_loss", "frequency": sys.maxsize}
        return config | never if self.follows_validation else config

    def fast_forward(self, step: int, epoch: int) -> None:
        if not self.follows_validation:
            with warnings.catch_warnings(action="ignore"):  # torch warns about the call order
                for _ in range(step if self.interval == "step" else epoch):
                    self.scheduler.step()


def learning_rate_factor(
    kind: str, step: int, done: float, end: float, settings: OptimizerSettings
) -> float:
    """Return the fraction of the peak learning rate. `done` and `end` are steps, or times."""
    warm_up = (step + 1) / (settings.warmup_steps + 1)
    if kind == "linear":
        decay = (end - done) / max(1.0, settings.decay_share * end)
    else:
        decay = (1 + math.cos(math.pi * min(1.0, done / end))) / 2 if kind == "cosine" else 1.0
    return max(0.0, min(1.0, warm_up, decay))


def make_schedule(
    optimizer: Optimizer,
    section: Mapping[str, Any],
    settings: OptimizerSettings,
    length: FitLength,
) -> Schedule:
    total_steps, clock = length.steps, length.clock
    if "_target_" in section:
        arguments = dict(section)
        interval = arguments.pop("interval", "step")
        require(interval in ("step", "epoch"), "scheduler.interval must be step or epoch.")
        if interval == "epoch" and total_steps:  # in the scheduler's own steps
            total_steps = math.ceil(total_steps / length.steps_per_epoch)
        arguments = _with_lengths(arguments, settings, total_steps)
        return Schedule(_build(optimizer, arguments), interval, arguments | {"interval": interval})
    kind = SchedulerSettings.of(section).kind
    require(total_steps or clock or kind == "constant", f"{_NEEDS_AN_END}, or max_time.")

    def factor(step: int) -> float:
        steps = length.moving_end.end_at(step) if length.moving_end else total_steps
        done, end = clock() if clock and not steps else (step, steps or 1)
        return learning_rate_factor(kind, step, done, end, settings)

    return Schedule(LambdaLR(optimizer, factor), "step", {"kind": kind, "steps": total_steps})


def fit_length(trainer: lightning.Trainer) -> FitLength:
    batches = min(loop.batches_per_epoch(trainer), sys.maxsize)
    steps_per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
    steps = trainer.estimated_stepping_batches
    moving = (each for each in trainer.callbacks if isinstance(each, MovingEnd))  # type: ignore[attr-defined]
    known = int(steps) if 0 < steps < math.inf else None
    return FitLength(known, max(1, steps_per_epoch), _clock(trainer), next(moving, None))


def timer_of(trainer: lightning.Trainer) -> Timer | None:
    timers = (each for each in trainer.callbacks if isinstance(each, Timer))  # type: ignore[attr-defined]
    return next((each for each in timers if each.time_remaining() is not None), None)


def _clock(trainer: lightning.Trainer) -> Callable[[], tuple[float, float]] | None:
    if (timer := timer_of(trainer)) is None:
        return None

    def clock() -> tuple[float, float]:
        allowed = round(1000 * (timer.time_elapsed() + (timer.time_remaining() or 0)))
        # Ranks must all take one learning rate, or their weights drift apart.
        used, allowed = Collectives(trainer.world_size).max(
            int(1000 * timer.time_elapsed()), allowed
        )
        return used, max(1, allowed)

    return clock


def _with_lengths(
    section: Mapping[str, Any], settings: OptimizerSettings, total_steps: int | None
) -> dict[str, Any]:
    """Fill in the scheduler's arguments that only the job knows, such as `total_steps`."""
    accepted = inspect.signature(instantiate.class_of(section, "scheduler", LRScheduler)).parameters
    known = {"warmup_steps": settings.warmup_steps, "decay_share": settings.decay_share}
    offered = known if "epochs" in section else known | {"total_steps": "total_steps"}
    arguments: dict[str, Any] = {key: value for key, value in offered.items() if key in accepted}
    arguments |= section
    for key, value in arguments.items():
        if value == "total_steps":
            require(total_steps, f"{_NEEDS_AN_END}.")
            arguments[key] = total_steps
        elif key == "schedulers":  # SequentialLR and ChainedScheduler
            arguments[key] = [_with_lengths(each, settings, total_steps) for each in value]
    return arguments


def _build(optimizer: Optimizer, section: Mapping[str, Any]) -> LRScheduler:
    own = {key: value for key, value in section.items() if key != "schedulers"}
    inner = [_build(optimizer, each) for each in section.get("schedulers", ())]
    nested = {"schedulers": inner} if inner else {}
    return instantiate.build(own, "scheduler", LRScheduler, optimizer=optimizer, **nested)
