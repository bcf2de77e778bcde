"""Records each validation, keeps the best model, and decides on early stopping."""

from typing import Any

import lightning
import safetensors.torch

from heldout.runs.folder import Run
from heldout.scoring.model import LogProbs
from heldout.support.errors import log
from heldout.training.config import EarlyStopping
from heldout.training.module import LanguageModule


class Recorder(lightning.Callback):
    """Every rank keeps the history. Only the one that is given a `run` writes."""

    def __init__(
        self, module: LanguageModule, run: Run | None, steps_per_epoch: int, stopping: EarlyStopping
    ) -> None:
        self.module, self.run = module, run
        self.steps_per_epoch, self.stopping = steps_per_epoch, stopping
        self.history: list[dict[str, Any]] = []
        self.best_weights: dict[str, Any] = {}
        # Kept so that the final figure needs no second pass over the validation text.
        self.best_log_probs: LogProbs | None = None

    @property
    def best(self) -> dict[str, Any]:
        return min(self.history, key=lambda row: row["val_loss"])

    @property
    def out_of_patience(self) -> bool:
        lowest, waited = float("inf"), 0
        for row in self.history:
            improved = row["val_loss"] < lowest - self.stopping.min_delta
            lowest, waited = (row["val_loss"], 0) if improved else (lowest, waited + 1)
        return self.stopping.patience is not None and waited >= self.stopping.patience

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if self.module.metrics is None:  # cut short by a signal
            return
        epochs = self.module.steps_done / self.steps_per_epoch
        row = {"epoch": int(epochs) if epochs.is_integer() else round(epochs, 4)}
        self.history.append(row | self.module.metrics)
        improved = self.best is self.history[-1]
        if improved:
            self.best_weights = self.module.model.network.weights()
            self.best_log_probs = self.module.log_probs
        self._write(with_model=improved)
        log.info("%s", _describe(self.history[-1], improved))
        if self.out_of_patience:
            log.info("Stopping early: no gain in %d validations.", self.stopping.patience)
            trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "best_weights": self.best_weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history, self.best_weights = state_dict["history"], state_dict["best_weights"]
        # A killed job may have written rows and a model that are newer than its checkpoint.
        self._write(with_model=bool(self.best_weights))

    def _write(self, with_model: bool) -> None:
        if self.run is None:
            return
        if with_model:
            weights = safetensors.torch.save(self.best_weights)
            self.run.write_model(self.module.model.description(), weights)
        self.run.write_metrics(self.history)


def _describe(row: dict[str, Any], best: bool) -> str:
    parts = [
        f"epoch {round(row['epoch'], 2):<5g} step {row['step']:<6}",
        f"train loss {row['train_loss'] or float('nan'):.4f}",
        f"validation loss {row['val_loss']:.4f}",
        f"perplexity {row['val_perplexity']:.5g}",
        f"(on {row['val_tokens']:,} tokens)" if row["val_capped"] else "",
        "best" if best else "",
    ]
    return "  ".join(filter(None, parts))
