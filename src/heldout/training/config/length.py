"""Decides how long to train, from `budget.*` and trainer.max_epochs, max_steps and max_time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from heldout.support.errors import require

BUDGET_LIMITS = ("budget.epochs", "budget.steps")


@dataclass(frozen=True)
class TrainingLength:
    """Training ends at whichever limit comes first. None means that there is no such limit."""

    epochs: int | None
    steps: int | None
    # Whether trainer.max_epochs or trainer.max_steps gave those two, in place of the budget's.
    is_from_trainer: bool
    max_time: str | Mapping[str, int] | None  # Lightning's limit on the time spent in its loop
    minutes: float | None  # the time budget of the whole command
    # A timed run's [from_step, max_steps] pairs: one for each time that its last step was set.
    planned_ends: list[list[int]] | None
    # False with no time budget, and when a timed run is repeated by its `planned_ends`.
    follows_clock: bool

    @staticmethod
    def of(budget: Mapping[str, Any], trainer: Mapping[str, Any]) -> "TrainingLength":
        """Interpret the `budget` and `trainer` sections of a configuration."""
        limits = [trainer.get("max_epochs"), trainer.get("max_steps")]
        is_from_trainer = any(limits)
        if not is_from_trainer:
            limits = [budget.get("epochs"), budget.get("steps")]
        epochs, steps = (None if limit == -1 else limit for limit in limits)  # -1 means no limit
        return TrainingLength(
            epochs,
            steps,
            is_from_trainer,
            max_time=trainer.get("max_time"),
            minutes=budget.get("minutes"),
            planned_ends=budget.get("ends"),
            follows_clock=bool(budget.get("minutes")) and not budget.get("by_steps"),
        )

    def require_stop_condition(self) -> None:
        require(
            not (self.minutes and self.max_time),
            "budget.minutes and trainer.max_time both set the time. Leave trainer.max_time out.",
        )
        require(
            self.epochs or self.steps or self.max_time or self.minutes,
            "Training would never end. Set budget.minutes, trainer.max_steps, max_epochs or "
            "max_time.",
        )

    def step_limit(self, steps_per_epoch: int) -> int | None:
        """Return the number of optimizer steps that `epochs` and `steps` allow together."""
        limits = [self.steps, self.epochs and self.epochs * steps_per_epoch]
        return min(filter(None, limits), default=None)

    def override_to_double_length(self, epochs_done: float, steps_done: int) -> str:
        """Return the override that would double the length of a run that ended by its steps."""
        ended_by_epochs = not self.is_from_trainer and self.epochs == epochs_done
        if ended_by_epochs and 2 * steps_done <= (self.steps or 0):
            return f"budget.epochs={2 * round(epochs_done)}"
        return f"trainer.max_steps={2 * steps_done}"


def changes_length(keys: Iterable[str]) -> bool:
    return any(key.startswith(("budget.", "trainer.max_", "model.nets")) for key in keys)


def without_planned_steps(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the steps that a timed run's config.yaml recorded, so that it follows the clock."""
    if not config["budget"].get("by_steps"):
        return config
    budget = {k: v for k, v in config["budget"].items() if k not in ("ends", "by_steps")}
    model = {key: value for key, value in config["model"].items() if key != "members"}
    return config | {"budget": budget, "model": model}
