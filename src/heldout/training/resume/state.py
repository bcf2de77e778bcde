"""What Lightning forgets when it resumes, kept in the module's part of the checkpoint."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from heldout.training.resume.loop_progress import Position


class Bookmark:
    def __init__(self, parts: int = 1) -> None:
        self.parts = parts  # batches in a step, as the loader counts them
        self.validated_at = -1
        self._resumed: Mapping[str, Any] = {}
        self._plateau_step_owed = False

    def state(self, trainer: Any, loop: Mapping[str, Any]) -> dict[str, Any]:
        position = Position.of(
            loop,
            trainer.accumulate_grad_batches,
            parts=self.parts,
            validated=self.validated_at == trainer.global_step,
            validate_every=getattr(trainer, "val_check_batch", None),
        )
        epochs = loop["epoch_progress"]["total"]
        metrics = trainer.callback_metrics.items()
        return {
            "position": dataclasses.asdict(position),
            "accumulating": trainer.accumulate_grad_batches,
            "metrics": {k: float(v) for k, v in metrics if k != "step" and v.numel() == 1},
            # Lightning takes that step after the hooks in which an epoch's checkpoint is saved.
            "plateau_step_owed": self._plateau_step_owed
            or epochs["completed"] < epochs["processed"],
        }

    def load(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        self._resumed, step = checkpoint["heldout"], checkpoint["global_step"]
        position = Position(**self._resumed["position"])
        self.validated_at = step if position.validated else -1
        self._plateau_step_owed = self._resumed.get("plateau_step_owed", False)
        checkpoint["loops"]["fit_loop"] |= position.in_parts(self.parts).loop_state(
            step, trainer.check_val_every_n_epoch
        )

    def start_training(self, trainer: Any) -> None:
        saved, self._resumed = self._resumed, {}
        # A callback may look for its monitor before anything has been logged again.
        for name, value in saved.get("metrics", {}).items():
            trainer.callback_metrics[name] = torch.tensor(value)
        # One may have changed the accumulation at the start of this epoch, which is not repeated.
        if "accumulating" in saved and saved["position"]["parts"] == self.parts:
            trainer.accumulate_grad_batches = saved["accumulating"]

    def start_epoch(self, trainer: Any) -> None:
        if self._plateau_step_owed:
            trainer.fit_loop.epoch_loop.update_lr_schedulers(
                "epoch", update_plateau_schedulers=True
            )
        self._plateau_step_owed = False

    def end_epoch(self, trainer: Any) -> None:
        """Lightning leaves a user's ReduceLROnPlateau alone after the epoch in which it resumed."""
        self._plateau_step_owed = trainer.fit_loop.restarting
