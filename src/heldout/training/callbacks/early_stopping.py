"""The `early_stopping` settings: ends training when the validation loss stops improving."""

from typing import Any

import lightning

from heldout.support.errors import log
from heldout.training.callbacks.recorder import RunRecorder, is_fitting
from heldout.training.config.settings import EarlyStoppingSettings


class EarlyStoppingByHistory(lightning.Callback):
    """Decides from the recorded validations alone, so a run can resume with another patience."""

    def __init__(self, settings: EarlyStoppingSettings, recorder: RunRecorder) -> None:
        self._settings, self._recorder = settings, recorder

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._stop_if_out_of_patience(trainer)

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if is_fitting(trainer):
            self._stop_if_out_of_patience(trainer)

    def _stop_if_out_of_patience(self, trainer: lightning.Trainer) -> None:
        lowest, waited = float("inf"), 0
        for row in self._recorder.history:
            improved = row["val_loss"] < lowest - self._settings.min_delta
            lowest, waited = (row["val_loss"], 0) if improved else (lowest, waited + 1)
        patience = self._settings.patience
        if patience is not None and waited >= patience and not trainer.should_stop:
            log.info("Stopping early: the loss has not improved in %d validations.", patience)
            trainer.should_stop = True
