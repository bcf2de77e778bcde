"""Learning-rate schedules: linear, cosine and constant, or any class that a `_target_` names."""

import inspect
import math
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import lightning
from lightning.pytorch.callbacks import Timer
from torch.nn import Parameter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from heldout.config import OptimizerSettings, SchedulerSettings
from heldout.nets.network import Network
from heldout.support.errors import require
from heldout.support.importing import class_of, instantiate
from heldout.training import lightning_internals as internals
from heldout.training.environment.ranks import SharedClock, gather
from heldout.training.optimizers import make_optimizer, saveable

_NEEDS_AN_END = (
    "The scheduler needs to know where training ends. Give the Trainer max_steps or max_epochs"
)
# The first steps are slow, so only after this share of max_time can the clock be the nearer limit.
_CLOCK_COUNTS_FROM = 0.1

Clock = Callable[[], tuple[float, float]]  # returns the milliseconds used and allowed


class MovingEnd(lightning.Callback):
    """A callback that changes `max_steps` during a fit. The built-in schedules decay towards it."""

    ends: list[list[int]]  # [from_step, max_steps] pairs, one for each change

    def end_at(self, step: int) -> int:
        return next(end for since, end in reversed(self.ends) if since <= step)


@dataclass(frozen=True)
class FitLength:
    """The limits of a Trainer's fit, in optimizer steps and in time."""

    steps: int | None
    steps_per_epoch: int  # the loader's, within the Trainer's limit_train_batches
    clock: Clock | None = None
    moving_end: MovingEnd | None = None


def fit_length(trainer: Any) -> FitLength:
    batches = min(internals.batches_per_epoch(trainer), sys.maxsize)
    steps = trainer.estimated_stepping_batches
    return FitLength(
        steps=int(steps) if 0 < steps < math.inf else None,
        steps_per_epoch=max(1, math.ceil(batches / trainer.accumulate_grad_batches)),
        clock=_clock(trainer),
        moving_end=next((each for each in trainer.callbacks if isinstance(each, MovingEnd)), None),
    )


def _clock(trainer: Any) -> Clock | None:
    timers = (each for each in trainer.callbacks if isinstance(each, Timer))
    timer = next((each for each in timers if each.time_remaining() is not None), None)
    if timer is None:
        return None
    allowed = max(1, 1000 * (timer._duration or 0))

    def clock() -> tuple[float, float]:
        # Ranks must all take one learning rate, or their weights drift apart.
        if isinstance(timer, SharedClock):
            return 1000 * timer.read(trainer), allowed
        return max(gather(int(1000 * timer.time_elapsed()), trainer.world_size)), allowed

    return clock


@dataclass(frozen=True)
class Schedule:
    """An optimizer's LRScheduler, and when it steps."""

    scheduler: Any
    interval: str
    settings: dict[str, Any]  # all that the learning rates depend on

    @property
    def _follows_validation(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    def for_lightning(self) -> dict[str, Any]:
        """Return what `configure_optimizers` has to."""
        config: dict[str, Any] = {"scheduler": self.scheduler, "interval": self.interval}
        if self._follows_validation:  # `after_validation` steps it, so Lightning never should
            config |= {"interval": "epoch", "monitor": "val_loss", "frequency": sys.maxsize}
        return {"optimizer": self.scheduler.optimizer, "lr_scheduler": config}

    def after_validation(self, loss: float) -> None:
        if self._follows_validation:
            self.scheduler.step(loss)

    def fast_forward(self, step: int, epoch: int) -> None:
        if not self._follows_validation:
            with warnings.catch_warnings(action="ignore"):  # torch warns about the call order
                for _ in range(step if self.interval == "step" else epoch):
                    self.scheduler.step()


def make_schedule(
    network: Network,
    length: FitLength,
    optimizer: Mapping[str, Any],
    scheduler: Mapping[str, Any],
    lr_scale: float = 1.0,
    precision: str = "",
    of_loss: Sequence[Parameter] = (),
) -> Schedule:
    """Build an optimizer with its scheduler, from those two sections of a configuration."""
    built = make_optimizer(network, optimizer, precision, of_loss)
    settings = OptimizerSettings.of(optimizer)
    for group in built.param_groups:
        group["lr"] = group["lr"] * lr_scale
    if "_target_" in scheduler:
        arguments, steps = dict(scheduler), length.steps
        interval = arguments.pop("interval", "step")
        require(interval in ("step", "epoch"), "scheduler.interval must be step or epoch.")
        if interval == "epoch" and steps:  # in the scheduler's own steps
            steps = math.ceil(steps / length.steps_per_epoch)
        arguments = _with_lengths(arguments, settings, steps)
        lr_scheduler, used = _build(built, arguments), arguments | {"interval": interval}
    else:
        kind, interval = SchedulerSettings.of(scheduler).kind, "step"
        lr_scheduler = LambdaLR(built, _factor_by_step(kind, settings, length))
        used = {"kind": kind, "steps": length.steps}
    record = {
        "optimizer": dict(optimizer),
        "optimizer_class": type(built).__name__,
        "scheduler": used,
        "lr_scale": lr_scale,
    }
    return Schedule(lr_scheduler, interval, saveable(record))


# The built-in schedules.


def _factor_by_step(
    kind: str, settings: OptimizerSettings, length: FitLength
) -> Callable[[int], float]:
    """Return the fraction of the peak learning rate, which decays towards the nearer limit."""
    require(length.steps or length.clock or kind == "constant", f"{_NEEDS_AN_END}, or max_time.")
    next_reading = 0  # the step at which to look at the clock again

    def decay(done: float, end: float) -> float:
        if kind == "linear":
            return (end - done) / max(1.0, settings.decay_share * end)
        return (1 + math.cos(math.pi * min(1.0, done / end))) / 2 if kind == "cosine" else 1.0

    def factor(step: int) -> float:
        nonlocal next_reading
        steps = length.moving_end.end_at(step) if length.moving_end else length.steps
        done, end = float(step), float(steps or 1)
        if length.clock and step >= next_reading:
            used, allowed = length.clock()
            if not steps or used / allowed > max(step / steps, _CLOCK_COUNTS_FROM):
                done, end = used, allowed
            else:  # the ranks have to agree on each reading, so a distant limit is seldom read
                next_reading = step + 1 + step // 20
        warm_up = (step + 1) / (settings.warmup_steps + 1)
        return max(0.0, min(1.0, warm_up, decay(done, end)))

    return factor


# A scheduler of the user's choice.


def _with_lengths(
    section: Mapping[str, Any], settings: OptimizerSettings, total_steps: int | None
) -> dict[str, Any]:
    """Fill in the scheduler's arguments that only the job knows, such as `total_steps`."""
    target = section.get("_target_")
    target = target if callable(target) else class_of(section, "scheduler", LRScheduler)
    accepted = inspect.signature(target).parameters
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
    if inner := [_build(optimizer, each) for each in section.get("schedulers", ())]:
        return instantiate(own, "scheduler", LRScheduler, optimizer=optimizer, schedulers=inner)
    if isinstance(section["_target_"], str):
        return instantiate(own, "scheduler", LRScheduler, optimizer=optimizer)
    return instantiate(own, "scheduler", LRScheduler, optimizer)  # a lambda may name it otherwise
