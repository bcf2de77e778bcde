"""Saves Lightning's checkpoint at a steady interval, and when a signal says to stop."""

import io
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from heldout.runs.folder import Run
from heldout.support import files
from heldout.support.errors import HeldoutError, Stopped, require
from heldout.training.batches import Batch
from heldout.training.callbacks import describe
from heldout.training.distributed.collectives import Ranks
from heldout.training.metrics import require_finite
from heldout.training.signals import stop_signals


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # torch raises a different kind for each way to be damaged
        raise HeldoutError(
            f"{path} is damaged, or a callback put more than tensors and plain values in it "
            f"({type(error).__name__}). Copy it again, or delete it to train from the start."
        ) from None


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own is not atomic across file systems, and says nothing if it may not write."""

    def __init__(self, read: Callable[[Path], dict[str, Any]] = read_checkpoint) -> None:
        self._read = read

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path)
            return
        buffer = io.BytesIO()  # torch.save to a file hides a full disk behind its own error
        torch.save(checkpoint, buffer)
        with files.atomic(Path(path)) as file:
            file.write(buffer.getbuffer())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return self._read(Path(path))


class Checkpoints(lightning.Callback):
    """It acts before a step, when every other callback is done with the last, or in a validation.

    Ranks with no `run` take part in saving, and write nothing.
    """

    def __init__(self, run: Run | None, interval_seconds: float) -> None:
        self._path = run.checkpoint if run else Path()
        self._interval_seconds = interval_seconds
        self._signal, self._stopped, self._within_validation = 0, False, False

    def state_dict(self) -> dict[str, Any]:
        return {"stopped": self._stopped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stopped = state_dict["stopped"]

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        steps = pl_module.steps_done
        highest, lowest = Ranks(trainer.world_size).highest(steps, -steps)
        require(highest == -lowest, "Ranks found different checkpoints. Put out= on a shared disk.")
        trainer.should_stop = self._stopped  # Lightning forgets that a callback had ended training

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._saved_at = time.monotonic()
        # Another callback may swap the weights for the length of a validation.
        self._within_validation = not describe.acting_callbacks(trainer)
        # Not earlier: Lightning installs its own handlers just before this hook.
        for number in stop_signals():
            signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, frame: Any) -> None:
        """Only sets a flag: saving in mid-step would store a mixture of two steps."""
        self._signal = self._signal or number

    def on_train_batch_start(
        self, trainer: lightning.Trainer, pl_module: Any, batch: Batch, batch_idx: int
    ) -> None:
        if batch.part == 0:
            self._save_if(time.monotonic() - self._saved_at >= self._interval_seconds, trainer)

    def on_validation_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._save_if(False, trainer)

    def on_validation_batch_start(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        if self._within_validation:
            self._save_if(False, trainer)

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._save_if(True, trainer)

    def _save_if(self, due: bool, trainer: lightning.Trainer) -> None:
        stop_signal, anywhere_due = Ranks(trainer.world_size).highest(self._signal, due)
        if stop_signal or anywhere_due:
            module: Any = trainer.lightning_module
            module.curves.read(trainer)  # a diverged loss names its step
            largest = torch.stack([p.detach().abs().max() for p in module.parameters()]).max()
            require_finite(largest.item(), f"A weight at step {trainer.global_step}")
            self._stopped = trainer.should_stop
            trainer.save_checkpoint(self._path, weights_only=False)
            self._saved_at = time.monotonic()
        if stop_signal:
            raise Stopped(stop_signal, trainer.global_step)
