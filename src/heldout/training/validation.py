"""The exact validation and test loss: each token is scored once, and summed over all ranks."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import lightning
import numpy as np
import safetensors.torch
import torch.distributed as dist

from heldout.config import require_float32_weights
from heldout.data.corpus import Corpus
from heldout.data.tokenizers.base import Ids
from heldout.runs.evaluation_log import record_test_evaluation
from heldout.scoring.held_out import HeldOut
from heldout.scoring.model import LogProbs, SpanModel
from heldout.scoring.scorer import END, FIRST, plan_spans, score_spans
from heldout.scoring.scores import exp
from heldout.scoring.statistics import loss_interval
from heldout.support.errors import log, require
from heldout.support.files import sha256
from heldout.support.terminal import ProgressMeter
from heldout.training import lightning_internals as internals
from heldout.training.batches import HeldOutText, ScoringBatch, token_rows
from heldout.training.environment.ranks import gather
from heldout.training.metrics import log_at_step, require_finite


@dataclass(frozen=True)
class HeldOutResult:
    metrics: dict[str, Any]
    log_probs: LogProbs | None  # of each token, or NaN for a repeat, if all that counts was scored


class ExactLoss(internals.ModuleCallback):
    """Collects the scores of held-out batches, and logs `val_loss`, `test_loss` and the rest."""

    def __init__(self) -> None:
        self.last_validation: HeldOutResult | None = None  # a line of metrics.jsonl
        self._scored: list[tuple[Ids, LogProbs]] = []  # this rank's positions and their scores
        self._text: HeldOutText | None = None  # None for a user's own DataLoader

    def prepare(self, trainer: lightning.Trainer, module: Any, stage: str) -> None:
        require_float32_weights(trainer.precision)
        if stage == "fit":
            module.network.require_causal()
        if stage == "fit" and module.network.net.gives_logits and trainer.precision != "32-true":
            # pythia's logits are in the thousands, where neighbouring bfloat16 values are 8 apart.
            log.warning(
                "Half precision ruins the gradients of some pretrained models. If the loss does "
                "not fall, use trainer.precision=32-true."
            )

    def add(self, model: SpanModel, batch: Any) -> None:
        self._text = batch.text if isinstance(batch, ScoringBatch) else None
        self._scored.append(score_batch(model, batch))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Note the text, so that its repeats do not count in any later validation or test."""
        if isinstance(corpus := getattr(trainer.datamodule, "corpus", None), Corpus):
            module.training_texts |= {e.sha256: e for e in corpus.training_texts if e.sha256}

    def on_validation_epoch_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._scored = []
        # All ranks must score the model that rank 0 saves, and each has changed its own buffers.
        if trainer.world_size > 1 and (buffers := list(pl_module.buffers())):
            dist._broadcast_coalesced(dist.group.WORLD, buffers, 1 << 28, src=0)  # type: ignore

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        """Score a `TextDataModule` batch that an overridden step did not pass to `super()`."""
        if isinstance(batch, ScoringBatch) and len(self._scored) <= batch_idx:
            self.add(pl_module.model, batch)

    def on_validation_epoch_end(self, trainer: lightning.Trainer, module: Any) -> None:
        if trainer.sanity_checking or not self._scored:
            return
        metrics = self._finish_validation(trainer, module).metrics
        if module.stock_schedule and internals.is_fitting(trainer):
            module.stock_schedule.after_validation(metrics["val_loss"])
        # Logging "step" makes it the loggers' x-axis, in place of Lightning's count from 0.
        logged = {k: v for k, v in metrics.items() if k == "step" or k.startswith("val_")}
        internals.log_overridably(module, logged)

    def on_validation_end(self, trainer: lightning.Trainer, module: Any) -> None:
        # ModelCheckpoint would otherwise use this stale "step" for {step} in later file names.
        trainer.callback_metrics.pop("step", None)

    def validate_outside_the_loop(self, trainer: Any, module: Any) -> HeldOutResult:
        """Validate before or after a fit, where Lightning cannot. All ranks must call this."""
        batches, device = trainer.datamodule.val_dataloader(), module.device
        self.on_validation_epoch_start(trainer, module.to(trainer.strategy.root_device))
        with ProgressMeter("Validating", len(batches)) as meter:
            for batch in batches:
                self.add(module.model, batch)
                meter.advance()
        module.to(device)
        result = self._finish_validation(trainer, module)
        metrics = {k: v for k, v in result.metrics.items() if k.startswith("val_")}
        log_at_step(trainer, trainer.global_step, metrics)
        return result

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]

    def on_test_epoch_end(self, trainer: lightning.Trainer, module: Any) -> None:
        if not self._scored:
            return
        metrics = self._total(trainer.world_size).metrics
        logged = {f"test_{k}": v for k, v in metrics.items() if k not in ("tokens", "capped")}
        internals.log_overridably(module, logged)
        if trainer.is_global_zero and self._text:
            if metrics["capped"]:
                log.warning("The Trainer limits these results to %d tokens.", metrics["tokens"])
            weights = safetensors.torch.save(module.model.network.weights())
            record_test_evaluation(self._text.sha256, "trainer.test", sha256(weights))

    def _finish_validation(self, trainer: lightning.Trainer, module: Any) -> HeldOutResult:
        total, step = self._total(trainer.world_size), trainer.global_step
        require_finite(total.metrics["loss"], f"The validation loss at step {step}")
        metrics = {"step": step} | module.training_metrics.finish_interval(trainer)
        metrics |= {f"val_{name}": value for name, value in total.metrics.items()}
        self.last_validation = HeldOutResult(metrics, total.log_probs)
        return self.last_validation

    def _total(self, ranks: int) -> HeldOutResult:
        """Sum the loss over all batches and ranks in float64. All ranks must call this."""
        scored = [batch for own in gather(self._scored, ranks) for batch in own]
        text, self._scored = self._text, []
        counted = [text.split.counted_scores(*each) for each in scored] if text else scored
        nats = -sum(float(values.sum(dtype=np.float64)) for _, values in counted)
        tokens = sum(len(values) for _, values in counted)
        metrics = {"loss": nats / tokens, "perplexity": exp(nats / tokens), "tokens": tokens}
        metrics["capped"] = text is not None and tokens < int(text.split.counted.sum())
        if text is None:
            if ranks > 1:
                warnings.warn(
                    "Lightning's sampler repeats rows of your DataLoader to even out the ranks, so "
                    "this loss may not be exact. A TextDataModule scores each token once.",
                    stacklevel=1,
                )
            return HeldOutResult(metrics, None)
        require(
            tokens <= text.split.counted.sum(),
            "Some tokens were scored twice. Pass the DataModule itself, as in "
            "trainer.fit(module, data), and call super().validation_step only once.",
        )
        log_probs = None
        if not metrics["capped"]:
            log_probs = np.full(len(text.split.tokens), np.nan, np.float32)
            for positions, values in scored:
                log_probs[positions] = values
        if text.split.source_blocks:
            metrics |= _source_metrics(text.split, counted)
        return HeldOutResult(metrics, log_probs)


def score_batch(model: SpanModel, batch: Any) -> tuple[Ids, LogProbs]:
    """Score any held-out batch in the model's own windows. Return the positions and scores."""
    own = model.window, model.stride
    if isinstance(batch, ScoringBatch):
        tokens, spans = batch.text.split.tokens, batch.spans
        if batch.text.window_and_stride != own:
            # The loader was made without the module. Each of the module's spans goes to the batch
            # that would have scored its first token, so every token is still scored once.
            spans = batch.text.split.counted_spans(plan_spans([len(tokens)], *own))
            ranges = np.searchsorted(spans[:, FIRST], batch.spans[:, [FIRST, END]])
            spans = np.concatenate([spans[low:high] for low, high in ranges])
    else:  # each row is scored alone, and its first token is only context
        rows = token_rows(batch).cpu().numpy()
        row_starts = np.arange(0, rows.size, rows.shape[1])[:, None, None]
        spans = row_starts + plan_spans([rows.shape[1] - 1], *own) + 1
        tokens, spans = rows.ravel(), spans.reshape(-1, 3)
    if not len(spans):
        return np.zeros(0, np.int64), np.zeros(0, np.float32)
    return score_spans(model, tokens, spans, model.tokenizer.start_id)


def _source_metrics(text: HeldOut, scored: Iterable[tuple[Ids, LogProbs]]) -> dict[str, float]:
    """Sum each block of each source. A source that went unscored is left out."""
    starts = np.concatenate(list(text.source_blocks.values()))
    sums = np.zeros((2, len(starts)))  # [nats and tokens, blocks]
    for positions, values in scored:
        block = np.searchsorted(starts, positions, side="right") - 1
        sums[0] -= np.bincount(block, values, len(starts))
        sums[1] += np.bincount(block, minlength=len(starts))
    metrics = {}
    for name, blocks in text.source_blocks.items():
        (nats, tokens), sums = np.split(sums, [len(blocks)], axis=1)
        if tokens.any():
            metrics[f"loss/{name}"] = loss = float(nats.sum() / tokens.sum())
            if interval := loss_interval(nats, tokens):  # the 95% interval is the loss ± the margin
                metrics[f"loss_margin/{name}"] = interval[1] - loss
            metrics |= {f"perplexity/{name}": exp(loss), f"tokens/{name}": int(tokens.sum())}
    return metrics
