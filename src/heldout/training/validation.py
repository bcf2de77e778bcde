"""Scores held-out text batch by batch, and sums the validation or test loss over all ranks."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from heldout.data.documents import sources_of
from heldout.data.tokenizers.base import Ids, Tokenizer
from heldout.scoring.model import LogProbs, SpanModel
from heldout.scoring.scorer import score_spans
from heldout.scoring.scores import block_edges
from heldout.scoring.source_ranges import find_source_ranges
from heldout.scoring.statistics import loss_interval
from heldout.scoring.windows import END, FIRST, Spans, plan_spans
from heldout.support.errors import require
from heldout.training.batches import token_rows
from heldout.training.distributed.collectives import Collectives


@dataclass
class ScoringBatch:
    tokens: Ids  # the whole split
    spans: Spans  # the windows of it that this batch scores
    window_and_stride: tuple[int, int]
    text_sha256: str | None  # None for a batch from a user's own DataLoader
    source_blocks: Mapping[str, Ids] = field(default_factory=dict)  # see `source_blocks`


def source_blocks(text: str, tokens: Ids, tokenizer: Tokenizer) -> dict[str, Ids]:
    """Return, for each source of a text, the token at which each of its bootstrap blocks starts.

    They are the blocks of `Scores.by_source`, so the logged intervals equal the final ones.
    """
    byte_lengths = tokenizer.byte_lengths(text, tokens)
    byte_ends, blocks = np.cumsum(byte_lengths, dtype=np.int64), {}
    for source in find_source_ranges(sources_of(text), tokens, byte_lengths, tokenizer):
        inner_edges = block_edges(source.byte_end - source.byte_start)[1:-1]
        starts = np.searchsorted(source.own_byte_ends(byte_ends), inner_edges, side="right")
        blocks[source.name] = source.token_start + np.append(0, starts)
    return blocks


@dataclass
class ScoringLoader:
    """Wraps a list of batches, because Lightning treats a plain list as several dataloaders."""

    batches: list[ScoringBatch]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[ScoringBatch]:
        return iter(self.batches)


def as_scoring_batch(batch: Any, model: SpanModel) -> ScoringBatch:
    """Return any held-out batch as spans with the model's own window and stride."""
    own = model.window, model.stride
    if not isinstance(batch, ScoringBatch):
        # Each row is scored alone, and its first token is only context.
        rows = token_rows(batch).cpu().numpy()
        spans = plan_spans([rows.shape[1] - 1], *own) + 1
        row_starts = np.arange(0, rows.size, rows.shape[1])[:, None, None]
        return ScoringBatch(rows.ravel(), (row_starts + spans).reshape(-1, 3), own, None)
    if batch.window_and_stride == own:
        return batch
    # The loader was made without the module. Each of the module's spans goes to the batch that
    # would have scored its first token, so every token is still scored once.
    spans = plan_spans([len(batch.tokens)], *own)
    ranges = np.searchsorted(spans[:, FIRST], batch.spans[:, [FIRST, END]])
    spans = np.concatenate([spans[:0], *(spans[low:high] for low, high in ranges)])
    return replace(batch, spans=spans, window_and_stride=own)


def score_batch(model: SpanModel, batch: ScoringBatch) -> tuple[Ids, LogProbs]:
    """Return the positions that a batch scores, and the log-probabilities of their tokens."""
    if not len(batch.spans):
        return np.zeros(0, np.int64), np.zeros(0, np.float32)
    return score_spans(model, batch.tokens, batch.spans, model.tokenizer.start_id)


@dataclass(frozen=True)
class SourceLoss:
    loss: float  # in nats per token
    tokens: int
    margin: float | None  # the 95% interval is the loss plus or minus this


@dataclass(frozen=True)
class HeldOutLoss:
    loss: float  # in nats per token
    tokens: int
    text_sha256: str | None
    log_probs: LogProbs | None  # of each token of the split, if all of it was scored
    sources: Mapping[str, SourceLoss] = field(default_factory=dict)

    @property
    def is_partial(self) -> bool:
        """Whether a limit left part of the split unscored."""
        return self.text_sha256 is not None and self.log_probs is None


class LossAccumulator:
    """Collects this rank's log-probabilities during one pass over the validation or test data."""

    def __init__(self) -> None:
        self._scored: list[tuple[Ids, LogProbs]] = []
        self._split_tokens = 0
        self._text_sha256: str | None = None
        self._source_blocks: Mapping[str, Ids] = {}

    @property
    def batches(self) -> int:
        return len(self._scored)

    def add(self, model: SpanModel, batch: ScoringBatch) -> None:
        self._split_tokens, self._text_sha256 = len(batch.tokens), batch.text_sha256
        self._source_blocks = batch.source_blocks
        self._scored.append(score_batch(model, batch))

    def total(self, collectives: Collectives) -> HeldOutLoss:
        """Sum the loss over all batches and ranks in float64. All ranks must call this."""
        nats = -sum(values.sum(dtype=np.float64) for _, values in self._scored)
        tokens = sum(len(values) for _, values in self._scored)
        nats, tokens = collectives.sum(torch.tensor([nats, tokens], dtype=torch.float64)).tolist()
        require(
            not self._text_sha256 or tokens <= self._split_tokens,
            "Some tokens were scored twice. Pass the DataModule itself, as in "
            "trainer.fit(module, data), and call super().validation_step only once.",
        )
        if not self._text_sha256 and collectives.world_size > 1:
            warnings.warn(
                "Lightning's sampler repeats rows of your DataLoader to even out the ranks, so "
                "this loss may not be exact. A TextDataModule scores each token once.",
                stacklevel=1,
            )
        log_probs = None
        if self._text_sha256 and tokens == self._split_tokens:
            log_probs = np.zeros(self._split_tokens, np.float32)
            for positions, values in self._scored:
                log_probs[positions] = values
            log_probs = collectives.sum(torch.from_numpy(log_probs)).numpy()
        sources = self._source_losses(collectives) if self._source_blocks else {}
        return HeldOutLoss(nats / tokens, int(tokens), self._text_sha256, log_probs, sources)

    def _source_losses(self, collectives: Collectives) -> dict[str, SourceLoss]:
        """Sum each block of each source over all ranks. A source that went unscored is left out."""
        starts = np.concatenate(list(self._source_blocks.values()))
        sums = np.zeros((2, len(starts)))  # [nats and tokens, blocks]
        for positions, values in self._scored:
            block = np.searchsorted(starts, positions, side="right") - 1
            sums[0] -= np.bincount(block, values, len(starts))
            sums[1] += np.bincount(block, minlength=len(starts))
        sums, losses = collectives.sum(torch.from_numpy(sums)).numpy(), {}
        for name, blocks in self._source_blocks.items():
            (nats, tokens), sums = np.split(sums, [len(blocks)], axis=1)
            if tokens.any():
                loss, interval = float(nats.sum() / tokens.sum()), loss_interval(nats, tokens)
                losses[name] = SourceLoss(loss, int(tokens.sum()), interval and interval[1] - loss)
        return losses
