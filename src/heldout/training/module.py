"""The LightningModule, which trains any net."""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import lightning
import safetensors.torch
import torch
from torch import Tensor

from heldout.data.tokenizers.base import Tokenizer
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.models.neural import NeuralModel, build_network
from heldout.nets.network import Network
from heldout.runs.evaluation_log import record_test_evaluation
from heldout.scoring.model import LogProbs
from heldout.scoring.scorer import choose_window
from heldout.scoring.scores import exp
from heldout.support import schema
from heldout.support.errors import log, require
from heldout.support.files import sha256
from heldout.training.batches import Batch
from heldout.training.config.optimizer import OptimizerSettings
from heldout.training.config.trainer import require_float32_weights
from heldout.training.datamodule import Reading
from heldout.training.distributed.collectives import Ranks
from heldout.training.loss import loss_function
from heldout.training.metrics import Curves, require_finite
from heldout.training.optim import optimizers, schedules
from heldout.training.resume import checks, migrations
from heldout.training.resume.recurrent_state import Carry
from heldout.training.resume.state import Bookmark
from heldout.training.validation import ScoringBatch, Tally


@dataclass(frozen=True)
class Validation:
    metrics: dict[str, Any]  # a line of metrics.jsonl, but for its epoch
    log_probs: LogProbs | None  # if it covered the whole split


class LanguageModule(lightning.LightningModule):
    """Trains a `Network`, and logs its exact `val_loss` and `val_perplexity`.

    `optimizer` and `scheduler` take the keys of those config groups. `model` is what gets scored
    and saved: the network itself, or its running average.
    """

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
    ) -> None:
        super().__init__()
        scheduler = {"kind": scheduler} if isinstance(scheduler, str) else scheduler
        given = {"optimizer": optimizer or {}, "scheduler": scheduler, "seed": seed}
        # Beside `hparams`, which a subclass may overwrite.
        self.given = given = schema.plain(given | {"window": window, "stride": stride})
        if not isinstance(network, Network):  # as `load_from_checkpoint` gives it
            checks.require_trusted(network["class"], given, trust_code)
            network = build_network(network, trust_code=True)
        self.network, self.seed = network, given["seed"]
        self.tokenizer = tokenizer_from_json(tokenizer) if isinstance(tokenizer, str) else tokenizer
        require(
            network.vocab_size >= self.tokenizer.size,
            f"The network has {network.vocab_size} tokens. Give it all {self.tokenizer.size}.",
        )
        self.settings = OptimizerSettings.of(given["optimizer"])
        self.average = (
            copy.deepcopy(network).requires_grad_(False) if self.settings.average else None
        )
        self.model = NeuralModel(self.average or network, self.tokenizer)
        self.model.window, self.model.stride = choose_window(
            self.model, given["window"], given["stride"]
        )
        self.save_hyperparameters(dict(given))
        self._loss_of = loss_function(network, compile)
        # Over all fits, and in those of other Trainers. This Trainer's are its `global_step`.
        self.steps_done = self.earlier_steps = 0
        self.validation: Validation | None = None  # the last one in a fit
        self.curves, self._carry, self._tally = Curves(), Carry(), Tally()
        self._bookmark = Bookmark()
        # All that the rates depend on, unless `configure_optimizers` was replaced.
        self._recipe: dict[str, Any] | None = None
        self._plateau: Any = None
        self._resuming: dict[str, Any] | None = None

    def reading(self) -> Reading:
        net, model = self.network.net, self.model
        sizes = net.context, net.recurrent, model.window, model.stride, model.batch_tokens
        return Reading(self.tokenizer.sha256, *sizes, self.earlier_steps)

    @property
    def follows_its_settings(self) -> bool:
        """Whether this fit's optimizer came from them, and not from a replaced method."""
        return self._recipe is not None

    @property
    def _ranks(self) -> Ranks:
        return Ranks(self.trainer.world_size)

    def setup(self, stage: str) -> None:
        require_float32_weights(self.trainer.precision)
        if stage == "fit":
            self.network.require_causal()
            self.earlier_steps = max(0, self.steps_done - self.trainer.global_step)
            self.curves, self._carry = Curves(), Carry()
            self._recipe = self._plateau = self._resuming = None
            self._bookmark = Bookmark(self.trainer.accumulate_grad_batches)

    def configure_optimizers(self) -> Any:
        trainer = self.trainer
        optimizer = optimizers.make_optimizer(
            self.network, self.given["optimizer"], trainer.precision
        )
        length = schedules.length_of(trainer)
        schedule = schedules.make_schedule(
            optimizer, self.given["scheduler"], self.settings, length
        )
        rates = dataclasses.asdict(self.settings) | self.given["optimizer"]
        self._recipe = {"optimizer": rates, "scheduler": schedule.recipe}
        self._plateau = schedule.scheduler if schedule.follows_validation else None
        if self._resuming is None:
            schedule.wind_to(trainer.global_step, trainer.current_epoch)
        elif self._resuming["heldout"]["recipe"] != self._recipe:
            checks.take_new_rates(self._resuming, optimizer, schedule)
        return {"optimizer": optimizer, "lr_scheduler": schedule.for_lightning()}

    def on_train_start(self) -> None:
        require(
            self.trainer.val_check_batch is not None or self.trainer.world_size == 1,
            "With val_check_interval as a time, each rank goes by its own clock, and they would "
            "wait for each other forever. Give a number of batches.",
        )
        self._resuming = None
        self._bookmark.start_training(self.trainer)
        self.curves.start_clock()

    def on_train_epoch_start(self) -> None:
        self._bookmark.start_epoch(self.trainer)

    def on_train_epoch_end(self) -> None:
        self._bookmark.end_epoch(self.trainer)

    def training_step(self, batch: Batch, batch_idx: int | None = None) -> Tensor:
        batch.seed_torch(self.seed, self.earlier_steps, self.global_rank, stream=0)
        loss, penalty, state = self._loss(batch.tokens, self._carry.state_for(batch))
        if self.network.net.recurrent:
            self._carry.keep(batch, state)
        share, tokens = len(batch.tokens) / batch.size, batch.size * (batch.tokens.shape[1] - 1)
        self.curves.note_batch(self.trainer.fit_loop.batch_idx, loss.detach() * share, tokens)
        self.log("train_loss", loss, logger=False, batch_size=1)  # for callbacks that monitor it
        # Ranks may hold unequal shares of a batch, and Lightning averages as though they did not.
        weighted: Tensor = (loss + penalty) * (share * self.trainer.world_size)
        return weighted

    def _loss(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any, Any]:
        return self._loss_of(self.network, self.settings, tokens, state)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.trainer.loggers:
            self.curves.note_gradients([p.grad for p in self.parameters() if p.grad is not None])

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        # Not in on_train_batch_end: callbacks that save come before it.
        super().optimizer_step(*args, **kwargs)
        self.steps_done += 1
        self._carry.end_step()
        if self.average is not None:
            # A short memory at first, so that the untrained weights soon fade from the average.
            rate = max(1 - self.settings.average, min(1.0, 5 / self.steps_done))
            with torch.no_grad():
                torch._foreach_lerp_(
                    [*self.average.parameters()], [*self.network.parameters()], rate
                )
        self.curves.end_step(self.trainer, self.trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_end(self) -> None:
        self.curves.read(self.trainer)

    def on_validation_epoch_start(self) -> None:
        self.curves.read(self.trainer)
        self._tally = Tally()

    def validation_step(self, batch: ScoringBatch, batch_idx: int | None = None) -> None:
        self._tally.add(self.model, batch)

    def on_validation_epoch_end(self) -> None:
        if self.trainer.sanity_checking:
            return
        metrics = self.conclude(self._tally).metrics
        if self._plateau and self.trainer.state.fn == "fit":
            self._plateau.step(metrics["val_loss"])
        # Loggers put "step" on their axis, in place of Lightning's count from 0.
        self._log_figures({k: v for k, v in metrics.items() if k.startswith(("val_", "step"))})

    def conclude(self, tally: Tally) -> Validation:
        """Turns the scored validation batches into figures. All ranks must call this together."""
        figure, step = tally.total(self._ranks), self.trainer.global_step
        require_finite(figure.loss, f"The validation loss at step {step}")
        means = self.curves.close_stretch(self.trainer)
        metrics = {
            "step": step,
            "train_loss": means["train_loss"],
            "val_loss": figure.loss,
            "val_perplexity": exp(figure.loss),
            "val_tokens": figure.tokens,
            "val_capped": figure.log_probs is None,
            "tokens_per_second": means["tokens_per_second"],
        }
        self.validation, self._bookmark.validated_at = Validation(metrics, figure.log_probs), step
        return self.validation

    def on_validation_end(self) -> None:
        # Left there, it would stand for {step} in the name of every later checkpoint.
        self.trainer.callback_metrics.pop("step", None)
        self.curves.start_clock()

    def on_test_epoch_start(self) -> None:
        self._tally = Tally()

    def test_step(self, batch: ScoringBatch, batch_idx: int | None = None) -> None:
        self._tally.add(self.model, batch)

    def on_test_epoch_end(self) -> None:
        figure = self._tally.total(self._ranks)
        self._log_figures({"test_loss": figure.loss, "test_perplexity": exp(figure.loss)})
        if self.trainer.is_global_zero:
            if figure.log_probs is None:
                log.warning("The Trainer limits these figures to %d test tokens.", figure.tokens)
            weights = safetensors.torch.save(self.model.network.weights())
            record_test_evaluation(figure.text_sha256, "trainer.test", sha256(weights))

    def _log_figures(self, figures: Mapping[str, float]) -> None:
        # They are the same on every rank already, so their maximum leaves them as they are.
        self.log_dict({k: float(v) for k, v in figures.items()}, sync_dist=True, reduce_fx="max")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = self.trainer
        self.curves.read(trainer)
        checkpoint["hyper_parameters"] = checkpoint.get("hyper_parameters", {}) | {
            "network": self.model.description(),
            "tokenizer": self.tokenizer.to_json(),
        }
        checkpoint["heldout"] = {
            "steps_done": self.steps_done,
            "tokenizer_sha256": self.tokenizer.sha256,
            **self._bookmark.state(trainer, checkpoint["loops"]["fit_loop"]),
            "recipe": self._recipe,
            "curves": self.curves.state_dict(),
            "carry": self._carry.gathered(self._ranks),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["heldout"] = migrations.module_state(checkpoint, self._bookmark.parts)
        checks.require_same_tokenizer(saved.get("tokenizer_sha256"), self.tokenizer)
        self.steps_done = saved["steps_done"]
        if self._trainer is None or self.trainer.state.fn != "fit":
            return
        self.earlier_steps = self.steps_done - checkpoint["global_step"]
        self.curves, self._carry = Curves(saved["curves"]), Carry(saved["carry"])
        self._resuming = checkpoint
        self._bookmark.load(self.trainer, checkpoint)
