"""The LightningModule: the training step, validation, and the optimizer for any net."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import lightning
import safetensors.torch
import torch
from torch import Tensor

from heldout.data.tokenizers.base import Tokenizer
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.models.neural import NeuralModel, build_network
from heldout.nets.base import copy_module
from heldout.nets.network import Network
from heldout.runs.evaluation_log import record_test_evaluation
from heldout.scoring.scorer import choose_window
from heldout.scoring.scores import exp
from heldout.support import schema
from heldout.support.errors import log, require
from heldout.support.files import sha256
from heldout.training.batches import Batch, RandomStream, token_rows
from heldout.training.config.optimizer import OptimizerSettings
from heldout.training.config.trainer import require_float32_weights
from heldout.training.datamodule import BatchSpec
from heldout.training.distributed.collectives import Collectives
from heldout.training.hooks import always_runs, keep_base_hooks
from heldout.training.initialization import mark_word_characters
from heldout.training.loss import loss_function
from heldout.training.metrics import (
    MetricsBuffer,
    ValidationResult,
    is_validation_metric,
    source_metrics,
)
from heldout.training.optim import schedules
from heldout.training.optim.ema import update_ema
from heldout.training.optim.optimizers import (
    make_optimizer,
    scale_learning_rates,
    with_learning_rate,
)
from heldout.training.precision import warn_if_precision_ruins_gradients
from heldout.training.resume import checks, loop
from heldout.training.resume.recurrent_state import RecurrentState
from heldout.training.resume.state import ResumeState
from heldout.training.validation import LossAccumulator, ScoringBatch, as_scoring_batch, score_batch


class LanguageModule(lightning.LightningModule):
    """Trains a `Network`, and logs its exact `val_loss` and `val_perplexity`.

    `optimizer` and `scheduler` take the keys of those config groups, and `lr_scale` multiplies
    every learning rate. The attribute `model` is what gets scored and saved: the network itself,
    or the exponential moving average (EMA) of it.
    """

    # Lightning's learning-rate finder sets this. A value that is set after a Trainer has seen the
    # module replaces the learning rate of every parameter group. An earlier one is left alone.
    learning_rate: float | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keep_base_hooks(cls, LanguageModule)

    def __init__(
        self,
        network: Network | Mapping[str, Any],
        tokenizer: Tokenizer | str,
        optimizer: Mapping[str, Any] | None = None,
        seed: int = 0,
        *,
        scheduler: str | Mapping[str, Any] = "linear",
        window: int | None = None,
        stride: int | None = None,
        compile: bool | str = False,
        trust_code: bool = False,
        lr_scale: float = 1.0,
    ) -> None:
        super().__init__()
        scheduler = {"kind": scheduler} if isinstance(scheduler, str) else scheduler
        given = {"optimizer": optimizer or {}, "scheduler": scheduler, "seed": seed}
        given["lr_scale"] = lr_scale
        # These are kept apart from `hparams`, which a subclass may overwrite.
        self.init_arguments = given = schema.plain(given | {"window": window, "stride": stride})
        self.save_hyperparameters(dict(given))
        if not isinstance(network, Network):  # `load_from_checkpoint` passes its description
            checks.require_trusted(network, given, trust_code)
            # Without trust_code, the classes are those that the user has imported.
            described = network if trust_code else {**network, "code": {}}
            network = build_network(described, trust_code=True)
        self.network, self.seed = network, given["seed"]
        self.tokenizer = tokenizer_from_json(tokenizer) if isinstance(tokenizer, str) else tokenizer
        require(
            network.vocab_size >= self.tokenizer.size,
            f"The network has a vocabulary of {network.vocab_size} tokens, and the tokenizer has "
            f"{self.tokenizer.size}. Build the network with tokenizer.size.",
        )
        mark_word_characters(network, self.tokenizer)
        self.optimizer_settings = OptimizerSettings.of(given["optimizer"])
        has_ema = self.optimizer_settings.average
        self.average = copy_module(network).requires_grad_(False) if has_ema else None
        self.model = NeuralModel(self.average or network, self.tokenizer)
        self.model.window, self.model.stride = choose_window(
            self.model, given["window"], given["stride"]
        )
        self._loss_function = loss_function(network, compile)
        # `steps_done` counts the optimizer steps of all fits. `earlier_steps` counts those that
        # this Trainer's `global_step` leaves out, because an earlier Trainer took them.
        self.steps_done = self.earlier_steps = 0
        self.last_validation: ValidationResult | None = None
        self._held_out_loss = LossAccumulator()
        self._hooks_that_ran: set[str] = set()
        self._configured_with: dict[str, Any] = {}  # set by `configure_optimizers`
        self._start_fit(accumulation_steps=1)

    def _start_fit(self, accumulation_steps: int) -> None:
        self.metrics_buffer, self._recurrent_state = MetricsBuffer(), RecurrentState()
        self._resume_state = ResumeState(accumulation_steps)
        self._schedule: schedules.Schedule | None = None
        self._is_first_batch = True

    def forward(self, tokens: Tensor) -> Tensor:
        """Map ids [batch, time] to the next token's log-probabilities [batch, time, vocab]."""
        log_probs: Tensor = (self.network if self.training else self.model.network)(tokens)
        return log_probs

    def batch_spec(self) -> BatchSpec:
        net, model = self.network.net, self.model
        sizes = net.context, net.recurrent, model.window, model.stride, model.batch_tokens
        return BatchSpec(self.tokenizer, *sizes, self.earlier_steps)

    @always_runs
    def setup(self, stage: str) -> None:
        require_float32_weights(self.trainer.precision)
        if stage == "fit":
            self.network.require_causal()
            self.earlier_steps = max(0, self.steps_done - self.trainer.global_step)
            self._start_fit(self.trainer.accumulate_grad_batches)

    # The optimizer and the learning-rate schedule.

    def configure_optimizers(self) -> Any:
        trainer, given = self.trainer, self.init_arguments
        if self._has_new_learning_rate():
            given["optimizer"] = with_learning_rate(given["optimizer"], self.learning_rate)
            self.hparams["optimizer"] = given["optimizer"]
            self.hparams["lr_scale"] = given["lr_scale"] = 1.0
            self.optimizer_settings = OptimizerSettings.of(given["optimizer"])
        self._configured_with = {"learning_rate": self.learning_rate}
        optimizer = make_optimizer(self.network, given["optimizer"], trainer.precision)
        scale_learning_rates(optimizer, given["lr_scale"])
        self._schedule = schedules.make_schedule(
            optimizer, given["scheduler"], self.optimizer_settings, schedules.fit_length(trainer)
        )
        settings = dataclasses.asdict(self.optimizer_settings) | given["optimizer"]
        if given["lr_scale"] != 1:  # older checkpoints lack the key, and would seem to differ
            settings["lr_scale"] = given["lr_scale"]
        self._resume_state.restore_schedule(trainer, optimizer, self._schedule, settings)
        return {"optimizer": optimizer, "lr_scheduler": self._schedule.for_lightning()}

    def _has_new_learning_rate(self) -> bool:
        before = self._configured_with.get("learning_rate", self.learning_rate)
        return self.learning_rate not in (None, before)

    @property
    def uses_user_optimizer(self) -> bool:
        """Whether a user has replaced `configure_optimizers` for this fit."""
        return self._schedule is None

    # Training.

    def training_step(self, batch: Any, batch_idx: int | None = None) -> Tensor:
        batch = self._as_training_batch(batch)
        if self._is_first_batch and self.network.net.gives_logits:
            warn_if_precision_ruins_gradients(self.network, batch.tokens, self.trainer.precision)
        self._is_first_batch = False
        batch.seed_torch(self.seed, self.earlier_steps, self.global_rank, RandomStream.DROPOUT)
        loss, penalty, state = self._loss(batch.tokens, self._recurrent_state.before(batch))
        self._recurrent_state.save(batch, state)

        share = len(batch.tokens) / batch.global_size  # this rank's fraction of the micro-batch
        tokens = batch.global_size * (batch.tokens.shape[1] - 1)
        self.metrics_buffer.add_batch(loop.batch_index(self.trainer), loss.detach() * share, tokens)
        self.log("train_loss", loss, logger=False, batch_size=1)  # for callbacks that monitor it
        # Ranks may hold unequal shares, and DDP averages their gradients as though they did not.
        weighted: Tensor = (loss + penalty) * (share * self.trainer.world_size)
        return weighted

    def _loss(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any, Any]:
        return self._loss_function(self.network, self.optimizer_settings, tokens, state)

    def _as_training_batch(self, batch: Any) -> Batch:
        trainer = self.trainer
        if not isinstance(batch, Batch):  # it is from a user's own DataLoader
            tokens, ranks = token_rows(batch), trainer.world_size
            micro_batch = loop.batch_index(trainer) % trainer.accumulate_grad_batches
            sizes = ranks * len(tokens), 1, micro_batch
            return Batch(tokens, slice(None), *sizes, trainer.global_step, False, False, ranks)
        require(
            batch.world_size == trainer.world_size,
            "On several ranks, pass the DataModule itself, as in trainer.fit(module, data).",
        )
        return batch

    @always_runs
    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.trainer.loggers:
            self.metrics_buffer.add_gradient_norm(self.parameters())

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        # Not in on_train_batch_end, which comes after the callbacks that save checkpoints.
        self._finish_step()

    @always_runs
    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._finish_step_if_missed()

    def _finish_step_if_missed(self) -> None:
        """Account for a step that an override of `optimizer_step` took without `super()`."""
        if self.steps_done < self.earlier_steps + self.trainer.global_step:
            self._finish_step()

    def _finish_step(self) -> None:
        self.steps_done += 1
        self._recurrent_state.finish_step()
        if self.average is not None:
            update_ema(self.average, self.network, self.optimizer_settings.average, self.steps_done)
        self.metrics_buffer.finish_step(self.trainer, self.steps_done - self.earlier_steps)

    @always_runs
    def on_train_start(self) -> None:
        if self._schedule and self._has_new_learning_rate() and not self.trainer.global_step:
            self.trainer.strategy.setup_optimizers(self.trainer)  # after LearningRateFinder
        self._resume_state.start_training(self.trainer)
        self.metrics_buffer.restart_timer()

    @always_runs
    def on_train_epoch_start(self) -> None:
        self._resume_state.start_epoch(self.trainer)

    @always_runs
    def on_train_epoch_end(self) -> None:
        self._resume_state.end_epoch(self.trainer)

    @always_runs
    def on_train_end(self) -> None:
        self.metrics_buffer.flush(self.trainer)

    # Validation, testing and prediction.

    @always_runs
    def on_validation_epoch_start(self) -> None:
        self.metrics_buffer.flush(self.trainer)
        self._held_out_loss = LossAccumulator()
        self._forget_last_results()

    def validation_step(self, batch: Any, batch_idx: int | None = None) -> None:
        self._held_out_loss.add(self.model, as_scoring_batch(batch, self.model))

    @always_runs
    def on_validation_batch_end(
        self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0:  # again, in case the hook above was replaced on the instance
            self._forget_last_results()
        self._score_if_missed(batch, batch_idx)

    @always_runs
    def on_validation_epoch_end(self) -> None:
        accumulator, self._held_out_loss = self._held_out_loss, LossAccumulator()
        if self.trainer.sanity_checking or not accumulator.batches:
            return
        metrics = self.finish_validation(accumulator).metrics
        if self._schedule and self._schedule.follows_validation and self.trainer.state.fn == "fit":
            self._schedule.scheduler.step(metrics["val_loss"])
        # Logging "step" makes it the loggers' x-axis, in place of Lightning's count from 0.
        self._log_metrics(
            {k: v for k, v in metrics.items() if k == "step" or is_validation_metric(k)}
        )

    def finish_validation(self, accumulator: LossAccumulator) -> ValidationResult:
        """Turn the scored batches into metrics. All ranks must call this together."""
        total = accumulator.total(Collectives(self.trainer.world_size))
        self.last_validation = self.metrics_buffer.add_validation(self.trainer, total)
        self._resume_state.validated_at = self.trainer.global_step
        return self.last_validation

    @always_runs
    def on_validation_end(self) -> None:
        # ModelCheckpoint would otherwise use this stale "step" for {step} in later file names.
        self.trainer.callback_metrics.pop("step", None)
        self.metrics_buffer.restart_timer()

    @always_runs
    def on_test_epoch_start(self) -> None:
        self._held_out_loss = LossAccumulator()

    def test_step(self, batch: Any, batch_idx: int | None = None) -> None:
        self._held_out_loss.add(self.model, as_scoring_batch(batch, self.model))

    @always_runs
    def on_test_batch_end(
        self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._score_if_missed(batch, batch_idx)

    @always_runs
    def on_test_epoch_end(self) -> None:
        accumulator, self._held_out_loss = self._held_out_loss, LossAccumulator()
        if not accumulator.batches:
            return
        total = accumulator.total(Collectives(self.trainer.world_size))
        metrics = {"test_loss": total.loss, "test_perplexity": exp(total.loss)}
        self._log_metrics(metrics | source_metrics("test", total))
        if self.trainer.is_global_zero and total.text_sha256:
            if total.is_partial:
                log.warning("The Trainer limits these results to %d test tokens.", total.tokens)
            weights = safetensors.torch.save(self.model.network.weights())
            record_test_evaluation(total.text_sha256, "trainer.test", sha256(weights))

    def predict_step(self, batch: Any, batch_idx: int | None = None) -> Any:
        """Return each token's log-probability for a `TextDataModule` batch, or else `forward`."""
        if isinstance(batch, ScoringBatch):
            return torch.from_numpy(score_batch(self.model, as_scoring_batch(batch, self.model))[1])
        batch = batch.tokens[:, :-1] if isinstance(batch, Batch) else batch
        return self((batch[0] if isinstance(batch, list | tuple) else batch).long())

    def _forget_last_results(self) -> None:
        """Keep a subclass from taking the last validation's metrics for those of this one."""
        for name in list(filter(is_validation_metric, self.trainer.callback_metrics)):
            del self.trainer.callback_metrics[name]

    def _score_if_missed(self, batch: Any, batch_idx: int) -> None:
        """Score a `TextDataModule` batch that an overridden step did not pass to `super()`."""
        if isinstance(batch, ScoringBatch) and self._held_out_loss.batches <= batch_idx:
            self._held_out_loss.add(self.model, as_scoring_batch(batch, self.model))

    def _log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Log the metrics, except those that a subclass has just logged under the same name."""
        own = {k: float(v) for k, v in metrics.items() if k not in self.trainer.callback_metrics}
        # They are already the same on every rank, so taking their maximum changes nothing.
        self.log_dict(own, sync_dist=True, reduce_fx="max")

    # Checkpoints. The keys below "heldout" are part of the saved format. "curves" holds the running
    # sums of the training metrics, and "carry" holds a recurrent net's hidden state.

    @always_runs
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = self.trainer
        self._finish_step_if_missed()
        self.metrics_buffer.flush(trainer)
        checkpoint["hyper_parameters"] = checkpoint.get("hyper_parameters", {}) | {
            "network": self.model.description(),
            "tokenizer": self.tokenizer.to_json(),
        }
        checkpoint["heldout"] = {
            "steps_done": self.steps_done,
            "tokenizer_sha256": self.tokenizer.sha256,
            "tokenizer_rules_sha256": self.tokenizer.rules_sha256,
            **self._resume_state.state_dict(trainer, checkpoint),
            "curves": self.metrics_buffer.state_dict(),
            "carry": self._recurrent_state.gather(Collectives(trainer.world_size)),
        }

    @always_runs
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = self._resume_state.upgrade(checkpoint)
        checks.require_same_tokenizer(saved, self.tokenizer)
        self.steps_done = saved["steps_done"]
        if loop.is_in_fit(self):
            self.earlier_steps = self.steps_done - checkpoint["global_step"]
            self.metrics_buffer = MetricsBuffer(saved["curves"])
            self._recurrent_state = RecurrentState(saved["carry"])
            self._resume_state.load(self.trainer, checkpoint)
