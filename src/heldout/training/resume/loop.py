"""Reads and sets the parts of Lightning's fit loop that have no public interface.

pyproject.toml limits Lightning to the versions with which this package has been tested.
"""

import sys
from typing import Any

import lightning


def is_in_fit(module: lightning.LightningModule) -> bool:
    """Tell whether `trainer.fit` has the module. Its `trainer` property raises if there is none."""
    return module._trainer is not None and module.trainer.state.fn == "fit"


def batch_index(trainer: lightning.Trainer) -> int:
    """Return the index within its epoch of the latest training batch, or -1 before the first."""
    return trainer.fit_loop.batch_idx


def epochs_done(trainer: lightning.Trainer) -> float:
    return (trainer.fit_loop.total_batch_idx + 1) / trainer.num_training_batches


def batches_per_epoch(trainer: lightning.Trainer) -> float:
    """Return the length of the training loader, which is infinite if the loader has none."""
    trainer.fit_loop.setup_data()
    return trainer.num_training_batches


def set_max_steps(trainer: lightning.Trainer, steps: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps = steps


def validate_after_this_batch(trainer: lightning.Trainer, validate: bool) -> None:
    trainer.val_check_batch = 1 if validate else sys.maxsize


def batches_between_validations(trainer: Any) -> int | None:
    """Return None if validation goes by the clock, or if training has not been set up."""
    return getattr(trainer, "val_check_batch", None)


def is_first_epoch_after_resuming(trainer: lightning.Trainer) -> bool:
    return bool(trainer.fit_loop.restarting)


def step_plateau_schedulers(trainer: lightning.Trainer) -> None:
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
