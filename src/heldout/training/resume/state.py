"""Saves and restores what Lightning forgets when it resumes from a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from heldout.support.errors import require
from heldout.training.optim.schedules import Schedule
from heldout.training.resume import loop, migrations
from heldout.training.resume.loop_progress import LoopProgress


class ResumeState:
    """The loop progress of one fit, and the settings that its learning rates came from."""

    def __init__(self, accumulation_steps: int) -> None:
        self.validated_at = -1  # the step of the last validation
        self._accumulation_steps = accumulation_steps  # as the loader counts them
        # All that the learning rates depend on. None if a user's own optimizer is in use.
        self._learning_rate_settings: dict[str, Any] | None = None
        self._checkpoint: dict[str, Any] | None = None  # from loading it until training starts
        self._plateau_step_pending = False

    def state_dict(self, trainer: Any, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        loop_state = checkpoint["loops"]["fit_loop"]
        progress = LoopProgress.from_lightning(
            loop_state,
            trainer.accumulate_grad_batches,
            accumulation_steps=self._accumulation_steps,
            validated=self.validated_at == trainer.global_step,
            validate_every=loop.batches_between_validations(trainer),
        )
        epochs = loop_state["epoch_progress"]["total"]
        metrics = trainer.callback_metrics.items()
        return {
            "position": progress.to_saved(),  # the `LoopProgress`
            "accumulating": trainer.accumulate_grad_batches,
            "metrics": {k: float(v) for k, v in metrics if k != "step" and v.numel() == 1},
            # Lightning steps ReduceLROnPlateau after the hooks that save an epoch's checkpoint.
            "plateau_step_owed": self._plateau_step_pending
            or epochs["completed"] < epochs["processed"],
            "recipe": self._learning_rate_settings,  # the optimizer and scheduler settings
        }

    def upgrade(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Bring heldout's part of a checkpoint up to the present format, and return that part."""
        saved = migrations.upgrade_module_state(checkpoint, self._accumulation_steps)
        checkpoint["heldout"] = saved
        return saved

    def load(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        """Rewrite the checkpoint's loop state, before Lightning reads it."""
        self._checkpoint, saved, step = checkpoint, checkpoint["heldout"], checkpoint["global_step"]
        progress = LoopProgress.from_saved(saved["position"])
        self.validated_at = step if progress.validated else -1
        self._plateau_step_pending = saved.get("plateau_step_owed", False)
        checkpoint["loops"]["fit_loop"] |= progress.with_accumulation_steps(
            self._accumulation_steps
        ).to_lightning(step, trainer.check_val_every_n_epoch)

    def restore_schedule(
        self, trainer: Any, optimizer: Optimizer, schedule: Schedule, settings: Mapping[str, Any]
    ) -> None:
        """Advance a newly built scheduler to the step at which training continues."""
        self._learning_rate_settings = {"optimizer": settings, "scheduler": schedule.settings}
        if self._checkpoint is None:
            schedule.fast_forward(trainer.global_step, trainer.current_epoch)
        elif self._checkpoint["heldout"]["recipe"] != self._learning_rate_settings:
            _use_new_learning_rates(self._checkpoint, optimizer, schedule)

    def start_training(self, trainer: Any) -> None:
        require(
            loop.batches_between_validations(trainer) is not None or trainer.world_size == 1,
            "With val_check_interval as a time, each rank goes by its own clock, and they would "
            "wait for each other forever. Give a number of batches.",
        )
        saved, self._checkpoint = (self._checkpoint or {}).get("heldout", {}), None
        # A callback may look for the metric that it monitors before anything is logged again.
        for name, value in saved.get("metrics", {}).items():
            trainer.callback_metrics[name] = torch.tensor(value)
        # A callback may have set accumulate_grad_batches at the epoch's start, and won't run again.
        if "accumulating" in saved:
            progress = LoopProgress.from_saved(saved["position"])
            if progress.accumulation_steps == self._accumulation_steps:
                trainer.accumulate_grad_batches = saved["accumulating"]

    def start_epoch(self, trainer: Any) -> None:
        if self._plateau_step_pending:
            loop.step_plateau_schedulers(trainer)
        self._plateau_step_pending = False

    def end_epoch(self, trainer: Any) -> None:
        # Lightning does not step a user's ReduceLROnPlateau after the epoch in which it resumed.
        self._plateau_step_pending = loop.is_first_epoch_after_resuming(trainer)


def _use_new_learning_rates(
    checkpoint: dict[str, Any], optimizer: Optimizer, schedule: Schedule
) -> None:
    """Keep only the optimizer's saved moments. Lightning would restore the old learning rates."""
    if "optimizer_states" not in checkpoint:  # Lightning explains that it holds weights only
        return
    saved, saved_settings = checkpoint["optimizer_states"][0], checkpoint["heldout"]["recipe"]
    if saved_settings:
        before = saved_settings["optimizer"].get("_target_", "MuonAdamW").rpartition(".")[2]
        require(
            before == type(optimizer).__name__,
            f"This checkpoint holds the state of {before}, which {type(optimizer).__name__} "
            "cannot continue from. Use the same optimizer, or start a new fit from its weights.",
        )
    schedule.fast_forward(checkpoint["global_step"], checkpoint["heldout"]["position"]["epoch"])
    groups = optimizer.state_dict()["param_groups"]
    require(
        [each["params"] for each in saved.get("param_groups", groups)]
        == [each["params"] for each in groups],
        "The optimizer's parameter groups differ from the checkpoint's. Leave embedding_lr, "
        "embedding_weight_decay and other_lr set or unset, as they were.",
    )
    saved["param_groups"] = groups
    checkpoint["lr_schedulers"] = [schedule.scheduler.state_dict()]
