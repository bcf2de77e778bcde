"""The callback that records each validation, the best weights, and how the run was trained."""

import copy
from collections.abc import Mapping
from contextlib import closing, nullcontext
from typing import Any

import lightning
import safetensors.torch
import torch

from heldout.models.neural import NeuralModel
from heldout.nets.base import copy_module
from heldout.runs import code_hashes, record
from heldout.runs.cost import record_cost
from heldout.runs.folder import SCORES_SO_FAR, Run
from heldout.runs.saved_code import write_code
from heldout.scoring.model import LogProbs
from heldout.support.errors import log
from heldout.support.files import sha256
from heldout.support.terminal import ProgressMeter
from heldout.training import cost
from heldout.training.callbacks import describe
from heldout.training.callbacks.source_epochs import source_epochs
from heldout.training.jobs import run_folder
from heldout.training.jobs.base import TrainedModel
from heldout.training.metrics import ValidationResult, log_at_step
from heldout.training.module import LanguageModule
from heldout.training.resume import loop
from heldout.training.signals import stopping_at_once
from heldout.training.validation import LossAccumulator, as_scoring_batch


class RunRecorder(lightning.Callback):
    """Keeps the validation history and the best weights, and writes them to the run folder.

    Every rank keeps them, and only the rank that has a `run` writes. `chosen` holds the settings
    that heldout chose automatically.
    """

    state_key = "RunWriter"  # shared with that subclass, so their checkpoints are compatible

    def __init__(
        self, run: Run | None, config: Mapping[str, Any], chosen: Mapping[str, Any]
    ) -> None:
        self.run, self.config, self._chosen = run, config, dict(chosen)
        self.summary: dict[str, Any] = {}
        self._flops_per_token: float | None = None
        self.load_state_dict({"history": [], "best_weights": {}})

    def state_dict(self) -> dict[str, Any]:
        return self._record | {"history": self.history, "best_weights": self._best_weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._record = dict(state_dict)
        self.history: list[dict[str, Any]] = list(self._record.pop("history"))
        self._best_weights = self._record.pop("best_weights")
        # Kept so that the final result needs no second pass over the validation text.
        self.best_log_probs: LogProbs | None = None
        self._validated_weights: dict[str, torch.Tensor] = {}

    @property
    def best(self) -> dict[str, Any]:
        return min(self.history, key=lambda row: row["val_loss"])

    def best_model(self, module: LanguageModule, trainer: lightning.Trainer) -> NeuralModel:
        """Return a copy of the model with the best weights. The module keeps its last ones."""
        model = copy.copy(module.model)
        model.network = copy_module(model.network).to(trainer.strategy.root_device).eval()
        model.network.load_weights(self._best_weights)
        return model

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self.summary = describe.training_summary(trainer, pl_module)
        self._record_training(trainer, pl_module)
        if self.run is not None:
            text = trainer.datamodule.corpus.train
            self._flops_per_token = cost.flops_per_token(pl_module.network, text)
            self._write_cost(pl_module)
        # A killed job may have written rows and a model that are newer than its checkpoint.
        self._write(pl_module, with_model=bool(self._best_weights))
        is_new = pl_module.steps_done == pl_module.earlier_steps and not self.history
        is_continued = self.config.get("init_from") and self.config.get("continuing")
        is_trained = pl_module.network.net.gives_logits or is_continued
        if is_new and is_trained and not trainer.fast_dev_run:
            # A trained model is validated first, so that the gain shows, and so that it is kept if
            # no step beats it. There is nothing to save yet, so a signal need not wait.
            with stopping_at_once() if self.config.get("init_from") else nullcontext():
                self._validate(trainer, pl_module, _weights_of(pl_module))

    def _record_training(self, trainer: Any, module: LanguageModule) -> None:
        """Record this fit's settings, code and text, and how they differ from the checkpoint's."""
        code_files = code_hashes.hash_code(describe.training_code(trainer, module))
        splits = {name: each.sha256 for name, each in trainer.datamodule.corpus.splits.items()}
        fingerprint = record.training_fingerprint(self.config, code_files, splits)
        # What precision=auto comes to can change when a job resumes on other hardware.
        hardware = {"trainer.precision": str(trainer.precision)}
        # These keys are part of the checkpoint's format. "course" is the training fingerprint,
        # "start" is a hash of initial weights that were not new, and "resumes" lists what changed
        # on resuming.
        saved = self._record
        resumes, start = [*saved.get("resumes", [])], saved.get("start")
        if "course" not in saved:
            if self._starts_from_other_weights(module):
                start = sha256(safetensors.torch.save(module.network.weights()))[:12]
        elif changes := (
            record.changes(record.upgraded_fingerprint(saved["course"]), fingerprint)
            | record.changes(saved.get("hardware", hardware), hardware)
        ):
            resumes.append({"step": module.steps_done - module.earlier_steps, "changes": changes})
            self._apply_changes(changes, module)
        lineage = {"resumes": resumes, "start": start}
        self._record = lineage | {"course": fingerprint, "hardware": hardware}
        if self.run is not None:
            write_code(self.run.code, module.network.code)  # a resumed job needs it before a model
            code = {"code": fingerprint["code"], "code_files": code_files}
            self.run.update_meta(training=self.summary | code | lineage | {"chosen": self._chosen})

    def _starts_from_other_weights(self, module: LanguageModule) -> bool:
        return bool(self.config.get("init_from"))

    def _apply_changes(self, changes: Mapping[str, Any], module: LanguageModule) -> None:
        if record.invalidates_validation(changes):
            log.warning(
                "The validation text or settings have changed, so the best model is chosen only "
                "from the validations that follow."
            )
            self.history, self._best_weights = [], {}
        keys = [key for key in changes if key.startswith(("optimizer.", "scheduler."))]
        if keys and module.uses_user_optimizer:
            log.warning(
                "%s changed, but Lightning restores your own optimizer and scheduler as they were "
                "saved. For new values, start a new fit from load_from_checkpoint.",
                ", ".join(keys),
            )

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # Copy the weights here: an averaging callback swaps its own in only during validation.
        if batch_idx == 0 and is_fitting(trainer):
            self._validated_weights = _weights_of(pl_module)

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        validation, step = pl_module.last_validation, trainer.global_step
        # A subclass that validates its own batches in its own way leaves no result.
        has_result = validation is not None and validation.metrics["step"] == step
        # With accumulation, Lightning may validate twice between two optimizer steps.
        if is_fitting(trainer) and has_result and not self._has_row_for(step):
            self._add_row(trainer, pl_module, validation)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        """Validate the last step, which Lightning does only if that step ends an interval."""
        weights, seen = _weights_of(pl_module), self._validated_weights
        changed = any(not torch.equal(weights[name], seen[name]) for name in seen)
        if trainer.fast_dev_run or (self._has_row_for(trainer.global_step) and not changed):
            return
        self._validate(trainer, pl_module, weights)

    def _validate(self, trainer: Any, pl_module: Any, weights: dict[str, torch.Tensor]) -> None:
        accumulator, self._validated_weights, original_device = (
            LossAccumulator(),
            weights,
            pl_module.device,
        )
        pl_module.to(trainer.strategy.root_device)
        batches = trainer.datamodule.val_dataloader()
        with closing(ProgressMeter("Validating", len(batches))) as meter:
            for batch in batches:
                accumulator.add(pl_module.model, as_scoring_batch(batch, pl_module.model))
                meter.advance()
        pl_module.to(original_device)
        validation = pl_module.finish_validation(accumulator)
        metrics = {k: v for k, v in validation.metrics.items() if k.startswith("val_")}
        log_at_step(trainer, trainer.global_step, metrics)
        self._add_row(trainer, pl_module, validation)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self.run is not None:
            run_folder.mark_stopped(self.run, exception)

    def _has_row_for(self, step: int) -> bool:
        return bool(self.history and self.history[-1]["step"] == step)

    def _add_row(
        self, trainer: lightning.Trainer, module: LanguageModule, validation: ValidationResult
    ) -> None:
        epochs = loop.epochs_done(trainer)
        row = {"epoch": int(epochs) if epochs.is_integer() else round(epochs, 4)}
        self.history.append(row | validation.metrics)
        if improved := self.best is self.history[-1]:
            self._best_weights, self.best_log_probs = self._validated_weights, validation.log_probs
            self._write_scores_so_far(trainer, module)
        self._write_cost(module)
        self._write(module, with_model=improved)

    def _write_scores_so_far(self, trainer: Any, module: LanguageModule) -> None:
        """Save the best model's scores, so that `compare` and `report` can show a running job."""
        if self.run is not None and self.best_log_probs is not None:
            trained = TrainedModel(module.model, self.best_log_probs)
            scores = run_folder.validation_scores(trainer.datamodule.corpus, trained)
            self.run.write_other_scores(SCORES_SO_FAR, scores)

    def _write_cost(self, module: LanguageModule) -> None:
        if self.run is None:
            return
        total, per_token = module.metrics_buffer.total, self._flops_per_token
        steps = module.steps_done - module.earlier_steps  # a resuming Trainer has none yet
        # Steps go uncounted before an older checkpoint, and in a subclass's own training_step.
        is_whole = total.steps == steps
        record_cost(
            self.run,
            embedding_parameters=cost.embedding_parameters(module.network),
            train_tokens=total.tokens if is_whole else None,
            train_flops=round(total.tokens * per_token) if is_whole and per_token else None,
            train_seconds=round(total.seconds, 3) if is_whole else None,
        )
        if sources := source_epochs(module.trainer, steps):
            self.run.update_meta(training=self.run.meta()["training"] | {"sources": sources})

    def _write(self, module: LanguageModule, with_model: bool) -> None:
        if self.run is None:
            return
        if with_model:
            weights = safetensors.torch.save(self._best_weights)
            self.run.write_model(module.model.description(), weights)
        if self.history or self.run.metrics():
            self.run.write_metrics(self.history)
            self.run.write_loss_curve(module.metrics_buffer.loss_curve.rows())


def _weights_of(module: LanguageModule) -> dict[str, torch.Tensor]:
    weights = module.model.network.weights()
    # torch's pruning stores each pruned weight as NAME_orig and NAME_mask.
    for mask in [name for name in weights if name.endswith("_mask")]:
        if (original := mask.removesuffix("_mask") + "_orig") in weights:
            weights[mask.removesuffix("_mask")] = weights.pop(original) * weights.pop(mask)
    return weights


def is_fitting(trainer: lightning.Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking
