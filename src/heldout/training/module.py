"""The LightningModule, which trains any net."""

import copy
import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import lightning
import numpy as np
import torch
from torch import Tensor

from heldout.data.tokenizer import Ids, Tokenizer
from heldout.models.neural import NeuralModel
from heldout.nets.dropout import locked_dropout
from heldout.nets.network import Network
from heldout.scoring.model import LogProbs
from heldout.scoring.scorer import score_spans
from heldout.scoring.scores import exp
from heldout.support import schema
from heldout.support.errors import Diverged
from heldout.training.batches import Batch
from heldout.training.config import OptimizerSettings
from heldout.training.datamodule import ValidationBatch
from heldout.training.optimizer import MuonAdamW, rate_factor
from heldout.training.ranks import Ranks

# Reading a loss makes the host wait for the GPU, so losses are read in bunches, between steps.
_STEPS_BETWEEN_READS = 50


@dataclass
class Stretch:
    """Training since the last validation."""

    losses: list[float] = dataclasses.field(default_factory=list)  # one for each step
    tokens: int = 0
    seconds: float = 0.0


class LanguageModule(lightning.LightningModule):
    """Trains a `Network`, and logs its exact `val_loss` and `val_perplexity`.

    `optimizer` takes the keys of that config group. `model` is what gets scored and saved: the
    network itself, or its running average.
    """

    def __init__(
        self,
        network: Network,
        tokenizer: Tokenizer,
        optimizer: Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.network, self.seed = network, seed
        self.settings = schema.build(OptimizerSettings, optimizer or {}, "optimizer.")
        self.average = (
            copy.deepcopy(network).requires_grad_(False) if self.settings.average else None
        )
        self.model = NeuralModel(self.average or network, tokenizer)
        self.loss: Callable[[Tensor, Any], tuple[Tensor, Tensor, Any]] = self._loss
        self.total_steps: int | None = None  # by default, the Trainer's
        self.steps_done = 0
        self.stretch = Stretch()
        # A recurrent net's state for every sequence of a step. Other ranks' rows stay zero.
        self.carry: list[Tensor] = []
        self.stop_signal = 0
        # The last validation: its metrics, and log-probabilities if it covered the whole split.
        self.metrics: dict[str, Any] | None = None
        self.log_probs: LogProbs | None = None
        self._unread: list[Tensor] = []
        self._scored: list[tuple[Ids, LogProbs]] = []
        self._validation_size = 0
        self._clock = time.perf_counter()

    def setup(self, stage: str) -> None:
        self.ranks = Ranks()
        if stage == "fit":
            self.network.require_causal()

    def configure_optimizers(self) -> MuonAdamW:
        self.optimizer = MuonAdamW(self.network, self.settings)
        return self.optimizer

    def on_train_start(self) -> None:
        self.total_steps = self.total_steps or int(self.trainer.estimated_stepping_batches)
        for index, loaded in enumerate(self.carry):  # a checkpoint holds every rank's rows
            by_part = loaded.unflatten(0, (self.trainer.accumulate_grad_batches, -1))
            by_part[:, torch.arange(by_part.shape[1]) % self.ranks.count != self.global_rank] = 0
            self.carry[index] = loaded.to(self.device)

    def on_train_epoch_start(self) -> None:
        self._clock = time.perf_counter()

    def training_step(self, batch: Batch) -> Tensor:
        self._seed_dropout(batch)
        state = None
        if self.carry and not batch.starts_epoch:
            state = tuple(tensor[batch.rows].clone() for tensor in self.carry)
        loss, penalty, state = self.loss(batch.tokens, state)
        if self.network.net.recurrent:
            self.carry = self.carry or [t.new_zeros(batch.sequences, *t.shape[1:]) for t in state]
            for kept, tensor in zip(self.carry, state, strict=True):
                kept[batch.rows] = tensor.detach()
        # Ranks may hold unequal shares of a step, and Lightning averages as though they did not.
        share = len(batch.tokens) / batch.sequences
        if batch.part == 0:
            self._unread.append(loss.detach() * share)
            self.stretch.tokens += batch.sequences * (batch.tokens.shape[1] - 1)
        else:
            self._unread[-1] += loss.detach() * share
        return (loss + penalty) * (share * self.ranks.count * self.trainer.accumulate_grad_batches)

    def _loss(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any, Any]:
        hidden, state = self.network.net(tokens[:, :-1], state)  # [rows, context, width]
        dropped = locked_dropout(hidden, self.network.head_settings.dropout, training=True)
        loss = -self.network.head(dropped.flatten(0, 1), tokens[:, 1:].flatten()).mean()
        penalty: Tensor | float = 0.0
        if self.settings.activation_penalty:
            penalty += self.settings.activation_penalty * dropped.square().mean()
        if self.settings.temporal_penalty and hidden.shape[1] > 1:
            penalty += self.settings.temporal_penalty * hidden.diff(dim=1).square().mean()
        return loss, penalty, state

    def _seed_dropout(self, batch: Batch) -> None:
        """Masks depend only on where training stands, so a checkpoint needs no random state."""
        place = [self.seed, batch.step, batch.part, self.global_rank]
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        assert self.total_steps is not None
        self.optimizer.scale_rates(rate_factor(self.steps_done, self.total_steps, self.settings))
        super().optimizer_step(*args, **kwargs)
        self.steps_done += 1
        if self.average is not None:
            # A short memory at first, so that the untrained weights soon fade from the average.
            rate = max(1 - self.settings.average, min(1.0, 5 / self.steps_done))
            with torch.no_grad():
                torch._foreach_lerp_(
                    [*self.average.parameters()], [*self.network.parameters()], rate
                )

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if self.steps_done > batch.step and self.steps_done % _STEPS_BETWEEN_READS == 0:
            self.read_losses()

    def read_losses(self) -> None:
        """Move the losses of the last steps into `stretch`. All ranks must call this together."""
        if not self._unread:
            return
        losses = self.ranks.sum(torch.stack(self._unread).cpu().double()).tolist()
        self._unread = []
        for step, loss in enumerate(losses, self.steps_done - len(losses) + 1):
            self.require_finite(loss, f"The training loss at step {step}")
        now = time.perf_counter()
        self.stretch.losses += losses
        self.stretch.seconds += now - self._clock
        self._clock = now

    def require_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            raise Diverged(
                f"{what} is {'NaN' if math.isnan(value) else 'infinite'}: training diverged. "
                "The best model and the last checkpoint, if any, are kept.\nLower optimizer.lr, "
                "embedding_lr and other_lr, or set trainer.gradient_clip_val=1."
            )

    def on_validation_epoch_start(self) -> None:
        self.read_losses()
        self._scored, self.metrics, self.log_probs = [], None, None

    def validation_step(self, batch: ValidationBatch) -> None:
        self._validation_size = len(batch.tokens)
        if len(batch.spans) and not self.stop_signal:
            start_id = self.model.tokenizer.start_id
            self._scored.append(score_spans(self.model, batch.tokens, batch.spans, start_id))

    def on_validation_epoch_end(self) -> None:
        nats = -sum(values.sum(dtype=np.float64) for _, values in self._scored)
        tokens = sum(len(values) for _, values in self._scored)
        totals = torch.tensor([nats, tokens, self.stop_signal], dtype=torch.float64)
        nats, tokens, stopped = self.ranks.sum(totals).tolist()
        if stopped or self.trainer.sanity_checking:
            return
        self.require_finite(nats, f"The validation loss at step {self.steps_done}")
        if tokens == self._validation_size:
            log_probs = np.zeros(self._validation_size, np.float32)
            for positions, values in self._scored:
                log_probs[positions] = values
            self.log_probs = self.ranks.sum(torch.from_numpy(log_probs)).numpy()
        stretch, self.stretch = self.stretch, Stretch()
        self.metrics = {
            "step": self.steps_done,
            "train_loss": float(np.mean(stretch.losses)) if stretch.losses else None,
            "val_loss": nats / tokens,
            "val_perplexity": exp(nats / tokens),
            "val_tokens": int(tokens),
            "val_capped": tokens < self._validation_size,
            "tokens_per_second": stretch.tokens / stretch.seconds if stretch.seconds else None,
        }
        # Loggers put "step" on their axis. It is the same on every rank already, as all these are.
        self.log_dict({k: float(v) for k, v in self.metrics.items() if v is not None})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.read_losses()
        checkpoint["heldout"] = {
            "steps_done": self.steps_done,
            "stretch": dataclasses.asdict(self.stretch),
            "carry": [self.ranks.sum(tensor.to("cpu", copy=True)) for tensor in self.carry],
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["heldout"]
        self.steps_done, self.stretch = saved["steps_done"], Stretch(**saved["stretch"])
        self.carry = saved["carry"]
