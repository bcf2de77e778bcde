"""Saves at a steady interval and when told to stop, and restores exactly.

Lightning's own resume replays or skips batches in mid-epoch. Here the step number decides the
batch, the dropout masks and the learning rate, so a checkpoint is just that number and tensors.
"""

import io
import signal
import threading
import time
from pathlib import Path
from typing import Any

import lightning
import torch

from heldout.support import files
from heldout.support.errors import HeldoutError, Stopped, require
from heldout.training.batches import Batch
from heldout.training.recorder import Recorder

_STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]


class Checkpoints(lightning.Callback):
    def __init__(self, recorder: Recorder, interval_seconds: float) -> None:
        self.recorder, self.module = recorder, recorder.module
        self.interval_seconds = interval_seconds
        self._saved_at = time.monotonic()
        self._loaded: dict[str, Any] = {}

    def restore(self, path: Path) -> None:
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # torch raises a different kind for each way to be damaged
            raise HeldoutError(
                f"{path} is damaged ({type(error).__name__}). Copy it again, or delete it to "
                "train from the start."
            ) from None
        self.module.load_state_dict(checkpoint["state_dict"])
        self.module.on_load_checkpoint(checkpoint)
        self.recorder.load_state_dict(checkpoint["recorder"])
        self._loaded = {key: checkpoint[key] for key in ("optimizer", "precision")}

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        highest, lowest = self.module.ranks.highest(self.module.steps_done, -self.module.steps_done)
        require(highest == -lowest, "Ranks found different checkpoints. Put out= on a shared disk.")

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        # Not earlier: Lightning installs its own handlers just before this hook.
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                signal.signal(number, self._note_signal)
        if self._loaded:
            # The rates and decays are this job's, and only the running moments the saved ones.
            optimizer = self.module.optimizer
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self._loaded["optimizer"]})
            if self._loaded["precision"]:
                trainer.precision_plugin.load_state_dict(self._loaded["precision"])
            self._loaded = {}

    def _note_signal(self, number: int, frame: Any) -> None:
        """Only sets a flag: saving in mid-step would store a mixture of two steps."""
        self.module.stop_signal = number

    def on_train_batch_end(
        self, trainer: lightning.Trainer, pl_module: Any, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        if self.module.steps_done > batch.step:
            self._save_if_due(trainer)

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit":
            self._save_if_due(trainer)

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._save(trainer)

    def _save_if_due(self, trainer: lightning.Trainer) -> None:
        overdue = time.monotonic() - self._saved_at >= self.interval_seconds
        stop_signal, due = self.module.ranks.highest(self.module.stop_signal, overdue)
        if stop_signal or due:
            self._save(trainer)
        if stop_signal:
            raise Stopped(stop_signal, self.module.steps_done)

    def _save(self, trainer: lightning.Trainer) -> None:
        module, run = self.module, self.recorder.run
        checkpoint = {
            "state_dict": module.state_dict(),
            "optimizer": module.optimizer.state_dict()["state"],
            "precision": trainer.precision_plugin.state_dict(),
            "recorder": self.recorder.state_dict(),
        }
        module.on_save_checkpoint(checkpoint)
        largest = torch.stack([p.detach().abs().max() for p in module.network.parameters()]).max()
        module.require_finite(largest.item(), f"A weight at step {module.steps_done}")
        if run is not None:
            buffer = io.BytesIO()  # torch.save to a file hides a full disk behind its own error
            torch.save(checkpoint, buffer)
            with files.atomic(run.checkpoint) as file:
                file.write(buffer.getbuffer())
        # A launcher kills every rank when one exits, so none may leave before the file is whole.
        module.ranks.highest(0)
        self._saved_at = time.monotonic()
