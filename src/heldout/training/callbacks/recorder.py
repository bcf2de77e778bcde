"""Keeps what a run must remember: each validation, the best model, and how it was trained."""

import copy
from collections.abc import Mapping
from contextlib import closing, nullcontext
from typing import Any

import lightning
import safetensors.torch
import torch

from heldout.models.neural import NeuralModel
from heldout.runs import code_hashes, record
from heldout.runs.folder import Run
from heldout.scoring.model import LogProbs
from heldout.support.errors import log
from heldout.support.files import sha256
from heldout.support.terminal import ProgressMeter
from heldout.training.callbacks import describe
from heldout.training.jobs import run_folder
from heldout.training.metrics import log_point
from heldout.training.module import LanguageModule, Validation
from heldout.training.signals import stopping_at_once
from heldout.training.validation import Tally


class Recorder(lightning.Callback):
    """Every rank keeps the record. Only the one that has a `run` writes."""

    state_key = "RunWriter"  # so that either goes on from the other's checkpoint

    def __init__(self, run: Run | None, config: Mapping[str, Any]) -> None:
        self.run, self.config = run, config
        self.facts: dict[str, Any] = {}
        self.load_state_dict({"history": [], "best_weights": {}})

    def state_dict(self) -> dict[str, Any]:
        return self._record | {"history": self.history, "best_weights": self._best_weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._record = dict(state_dict)
        self.history: list[dict[str, Any]] = list(self._record.pop("history"))
        self._best_weights = self._record.pop("best_weights")
        # Kept so that the final figure needs no second pass over the validation text.
        self.best_log_probs: LogProbs | None = None
        self._validated_weights: dict[str, torch.Tensor] = {}

    @property
    def best(self) -> dict[str, Any]:
        return min(self.history, key=lambda row: row["val_loss"])

    def best_model(self, module: LanguageModule, trainer: lightning.Trainer) -> NeuralModel:
        """A copy: the module keeps its last weights."""
        model = copy.copy(module.model)
        model.network = copy.deepcopy(model.network).to(trainer.strategy.root_device).eval()
        model.network.load_weights(self._best_weights)
        return model

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        files = code_hashes.hash_code(describe.deciding_code(trainer, pl_module))
        splits = {name: each.sha256 for name, each in trainer.datamodule.corpus.splits.items()}
        course, before = record.course(self.config, files, splits), self._record
        kept: dict[str, Any] = {
            "resumes": [*before.get("resumes", [])],
            "start": before.get("start"),
        }
        # What `auto` comes to can change when a job goes on elsewhere.
        now = {"trainer.precision": str(trainer.precision)}
        if "course" not in before:
            if self._starts_from_other_weights(pl_module):
                kept["start"] = sha256(safetensors.torch.save(pl_module.network.weights()))[:12]
        elif changes := (
            record.changes(before["course"], course)
            | record.changes(before.get("hardware", now), now)
        ):
            step = pl_module.steps_done - pl_module.earlier_steps
            kept["resumes"].append({"step": step, "changes": changes})
            self._go_on_with(changes, pl_module)
        self._record = kept | {"course": course, "hardware": now}
        self.facts = describe.facts(trainer, pl_module)
        if self.run is not None:
            training = self.facts | {"code": course["code"], "code_files": files} | kept
            self.run.update_meta(training=training)
        # A killed job may have written rows and a model that are newer than its checkpoint.
        self._write(pl_module, with_model=bool(self._best_weights))
        is_new = pl_module.steps_done == pl_module.earlier_steps and not self.history
        if is_new and pl_module.network.net.gives_logits and not trainer.fast_dev_run:
            # A pretrained model is validated as it came, so that the gain shows. There is nothing
            # to save yet, so a signal need not wait.
            with stopping_at_once() if self.config.get("init_from") else nullcontext():
                self._validate(trainer, pl_module, _weights_of(pl_module))

    def _starts_from_other_weights(self, module: LanguageModule) -> bool:
        return bool(self.config.get("init_from"))

    def _go_on_with(self, changes: Mapping[str, Any], module: LanguageModule) -> None:
        if record.moves_validation(changes):
            log.warning("Validation has changed, so the best model is chosen anew from here on.")
            self.history, self._best_weights = [], {}
        rates = [key for key in changes if key.startswith(("optimizer.", "scheduler."))]
        if rates and not module.follows_its_settings:
            log.warning(
                "%s changed, but Lightning restores your own optimizer and scheduler as they were "
                "saved. For new rates, start a new fit from load_from_checkpoint.",
                ", ".join(rates),
            )

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # Now, because a callback that averages weights swaps them in for the batches alone.
        if batch_idx == 0 and is_fitting(trainer):
            self._validated_weights = _weights_of(pl_module)

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        # With accumulation, Lightning may validate twice between two optimizer steps.
        if is_fitting(trainer) and not self._has_row_for(trainer.global_step):
            self._add(trainer, pl_module, pl_module.validation)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        """Lightning validates the last step only if it happens to end an interval."""
        weights, seen = _weights_of(pl_module), self._validated_weights
        changed = any(not torch.equal(weights[name], seen[name]) for name in seen)
        if trainer.fast_dev_run or (self._has_row_for(trainer.global_step) and not changed):
            return
        self._validate(trainer, pl_module, weights)

    def _validate(self, trainer: Any, pl_module: Any, weights: dict[str, torch.Tensor]) -> None:
        tally, self._validated_weights, home = Tally(), weights, pl_module.device
        pl_module.to(trainer.strategy.root_device)
        batches = trainer.datamodule.val_dataloader()
        with closing(ProgressMeter("Validating", len(batches))) as meter:
            for batch in batches:
                tally.add(pl_module.model, batch)
                meter.advance()
        pl_module.to(home)
        validation = pl_module.conclude(tally)
        figures = {k: v for k, v in validation.metrics.items() if k.startswith("val_")}
        log_point(trainer, trainer.global_step, figures)
        self._add(trainer, pl_module, validation)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self.run is not None:
            run_folder.mark_stopped(self.run, exception)

    def _has_row_for(self, step: int) -> bool:
        return bool(self.history and self.history[-1]["step"] == step)

    def _add(
        self, trainer: lightning.Trainer, module: LanguageModule, validation: Validation
    ) -> None:
        epochs = (trainer.fit_loop.total_batch_idx + 1) / trainer.num_training_batches
        row = {"epoch": int(epochs) if epochs.is_integer() else round(epochs, 4)}
        self.history.append(row | validation.metrics)
        if improved := self.best is self.history[-1]:
            self._best_weights, self.best_log_probs = self._validated_weights, validation.log_probs
        self._write(module, with_model=improved)

    def _write(self, module: LanguageModule, with_model: bool) -> None:
        if self.run is None:
            return
        if with_model:
            weights = safetensors.torch.save(self._best_weights)
            self.run.write_model(module.model.description(), weights)
        if self.history or self.run.metrics():
            self.run.write_metrics(self.history)


def _weights_of(module: LanguageModule) -> dict[str, torch.Tensor]:
    weights = module.model.network.weights()
    for mask in [name for name in weights if name.endswith("_mask")]:  # as torch's pruning has them
        if (original := mask.removesuffix("_mask") + "_orig") in weights:
            weights[mask.removesuffix("_mask")] = weights.pop(original) * weights.pop(mask)
    return weights


def is_fitting(trainer: lightning.Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking
