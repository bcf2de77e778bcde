"""Saves Lightning's checkpoint at a steady interval, and when a signal says to stop."""

import signal
import time
from pathlib import Path
from typing import Any

import lightning
import torch

from heldout.runs.folder import Run
from heldout.support.errors import Stopped, require
from heldout.training.batches import Batch
from heldout.training.callbacks import describe
from heldout.training.distributed.collectives import Collectives
from heldout.training.metrics import require_finite
from heldout.training.signals import stop_signals


class CheckpointSaver(lightning.Callback):
    """Saves last.ckpt at an interval, at the end of training, and on a stop signal.

    It saves at the start of an optimizer step, when all callbacks have finished the previous one.
    After a stop signal it can also save during validation.

    Ranks with no `run` take part in saving, and write nothing.
    """

    state_key = "Checkpoints"  # its key in saved checkpoints

    def __init__(self, run: Run | None, interval_seconds: float) -> None:
        self._path = run.checkpoint if run else Path()
        self._interval_seconds = interval_seconds
        self._signal, self._stopped, self._may_save_in_validation = 0, False, False

    def state_dict(self) -> dict[str, Any]:
        return {"stopped": self._stopped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stopped = state_dict["stopped"]

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        steps = pl_module.steps_done
        highest, lowest = Collectives(trainer.world_size).max(steps, -steps)
        require(
            highest == -lowest,
            "The ranks found different checkpoints. Put the run folder (out=) on a disk that all "
            "nodes share.",
        )
        trainer.should_stop = self._stopped  # Lightning forgets that a callback had ended training

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._saved_at = time.monotonic()
        # Another callback may swap the weights for the length of a validation.
        self._may_save_in_validation = not describe.callbacks_that_affect_training(trainer)
        # Not earlier: Lightning installs its own handlers just before this hook.
        for number in stop_signals():
            signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, frame: Any) -> None:
        """Only set a flag. Saving in the middle of a step would store parts of two steps."""
        self._signal = self._signal or number

    def on_train_batch_start(
        self, trainer: lightning.Trainer, pl_module: Any, batch: Batch, batch_idx: int
    ) -> None:
        if batch.micro_batch == 0:
            self._save_if(time.monotonic() - self._saved_at >= self._interval_seconds, trainer)

    def on_validation_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._save_if(False, trainer)

    def on_validation_batch_start(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        if self._may_save_in_validation:
            self._save_if(False, trainer)

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._save_if(True, trainer)

    def _save_if(self, due: bool, trainer: lightning.Trainer) -> None:
        stop_signal, anywhere_due = Collectives(trainer.world_size).max(self._signal, due)
        if stop_signal or anywhere_due:
            module: Any = trainer.lightning_module
            module.metrics_buffer.flush(trainer)  # so that a NaN loss is reported with its step
            largest = torch.stack([p.detach().abs().max() for p in module.parameters()]).max()
            require_finite(largest.item(), f"A weight at step {trainer.global_step}")
            self._stopped = trainer.should_stop
            trainer.save_checkpoint(self._path, weights_only=False)
            self._saved_at = time.monotonic()
        if stop_signal:
            raise Stopped(stop_signal, trainer.global_step)
