"""Reads and sets the parts of Lightning's loops that have no public interface.

pyproject.toml limits Lightning to the versions with which this file has been tested.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import lightning
from lightning.fabric.utilities.cloud_io import _load
from lightning.pytorch.utilities.model_helpers import _restricted_classmethod

# Refuses `module.load_from_checkpoint(...)`, which looks as if it changed that module.
restricted_classmethod = _restricted_classmethod


class ModuleCallback(lightning.Callback):
    """A callback that a `LanguageModule` brings to its Trainer, through `configure_callbacks`."""

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if self not in getattr(module, "bookkeeping", ()):  # the Trainer has a new module
            trainer.callbacks = [each for each in trainer.callbacks if each is not self]
        else:
            self.prepare(trainer, module, stage)

    def prepare(self, trainer: lightning.Trainer, module: Any, stage: str) -> None:
        """Take the place of `setup`, for the module that this callback belongs to."""


def trainer_of(module: lightning.LightningModule) -> Any:
    """Return the module's Trainer or None, where its `trainer` property would raise."""
    return module._trainer


def is_fitting(trainer: lightning.Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def is_restarting(trainer: lightning.Trainer) -> bool:
    return bool(trainer.fit_loop.restarting)


def log_overridably(module: Any, metrics: Mapping[str, float]) -> None:
    """Log metrics at the end of an evaluation, such that the module's own values replace them.

    Lightning refuses a name that is logged twice in one hook, so they count as another hook's.
    Among hooks, the value whose name was last added to its results is the one that holds.
    """
    hook, results = module._current_fx_name, module.trainer._results
    module._current_fx_name = other_hook = hook.replace("_end", "_start")
    values = {name: float(value) for name, value in metrics.items()}
    # They are already the same on every rank, so taking their maximum changes nothing.
    module.log_dict(values, sync_dist=True, reduce_fx="max")
    module._current_fx_name = hook
    for key in [key for key in results if not key.startswith(other_hook)]:
        results[key] = results.pop(key)


def read_without_tensors(path: Any, weights_only: bool | None) -> dict[str, Any]:
    """Read a checkpoint from wherever `load_from_checkpoint` can. An open file is rewound."""
    start = path.tell() if hasattr(path, "seek") else None
    checkpoint: dict[str, Any] = _load(path, map_location="meta", weights_only=weights_only)
    if start is not None:
        path.seek(start)
    return checkpoint


def take_over_sigterm(trainer: Any, handler: Callable[[int, Any], None]) -> None:
    """Replace Lightning's handler, whose flag every step would broadcast and read from the GPU."""
    trainer._signal_connector._sigterm_notifier_fn = handler
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def skip_constant_buffers(module: Any) -> None:
    """Have DDP broadcast only those buffers in each step that training may change.

    It changes none in the layers of heldout or transformers. A user's layers and torch's may.
    """
    module._ddp_params_and_buffers_to_ignore = [
        name
        for prefix, layer in module.named_modules()
        if type(layer).__module__.startswith(("heldout.", "transformers."))
        for name, _ in layer.named_buffers(prefix, recurse=False)
    ]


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


def step_plateau_schedulers(trainer: lightning.Trainer) -> None:
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)


def is_ending_epoch(checkpoint: Mapping[str, Any]) -> bool:
    """Tell whether the checkpoint is being saved from a hook at the end of an epoch."""
    epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]["total"]
    return bool(epochs["completed"] < epochs["processed"])


def rewind(checkpoint: dict[str, Any], trainer: lightning.Trainer, accumulation_steps: int) -> int:
    """Take a checkpoint's loops back to its last whole optimizer step, and return that epoch.

    What Lightning does on resuming depends on the hook that saved the checkpoint. It may lose a
    validation, the end of an epoch, the rest of an epoch that was stopped early, or gradients that
    were half accumulated. The loop state that is written here loses nothing.
    """
    saved, state = checkpoint["heldout"]["resume"], checkpoint["loops"]["fit_loop"]
    epochs, batches = state["epoch_progress"]["total"], state["epoch_loop.batch_progress"]
    epoch, done = epochs["started"] - 1, batches["current"]["processed"]
    # An exhausted epoch has only the hooks at its end left to run.
    exhausted = batches["is_last_batch"] and done == batches["current"]["ready"]
    half_accumulated = 0 if exhausted else done % saved["accumulate_grad_batches"]
    done, total = done - half_accumulated, batches["total"]["processed"] - half_accumulated
    begun = epoch >= 0 and not (exhausted and epochs["processed"] == epochs["started"])
    if not begun:
        epoch, done, exhausted = epoch + 1, 0, False

    def converted(batches: int) -> int:
        """Count the same optimizer steps, which may now have another number of batches each."""
        return int(batches * accumulation_steps // saved["accumulation_steps"])

    done, total = converted(done), converted(total)
    # Lightning repeats a validation that has begun, and ignores it unless one is due.
    pending = int(done > 0 and not saved["validated"])
    # If one is due, Lightning first runs an iteration with no batch, and counts it as a step.
    every_batches, every_epochs = saved["validate_every"], trainer.check_val_every_n_epoch
    counted = done if every_epochs else total
    due = bool(every_batches) and counted % max(1, converted(every_batches)) == 0
    due &= (epoch + 1) % (every_epochs or 1) == 0

    epochs = _counts(epoch) | {"ready": epoch + 1, "started": epoch + begun}
    validation = _counts(0) | {"ready": pending, "started": pending}
    state |= {
        "epoch_progress": {"total": epochs, "current": dict(epochs)},
        "epoch_loop.batch_progress": _progress(_counts(total), _counts(done), exhausted),
        "epoch_loop.val_loop.batch_progress": _progress(validation, _counts(0), False),
        "epoch_loop.state_dict": {"_batches_that_stepped": checkpoint["global_step"] - due},
    }
    return int(epoch)


def _counts(done: int) -> dict[str, int]:
    return dict.fromkeys(("ready", "started", "processed", "completed"), done)


def _progress(total: dict[str, int], current: dict[str, int], last: bool) -> dict[str, Any]:
    return {"total": total, "current": current, "is_last_batch": last}
