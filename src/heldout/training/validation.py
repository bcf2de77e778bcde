"""Scores a held-out split batch by batch, and adds the ranks' parts up exactly."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from heldout.data.tokenizers.base import Ids
from heldout.scoring.model import LogProbs, SpanModel
from heldout.scoring.scorer import score_spans
from heldout.scoring.windows import Spans
from heldout.training.distributed.collectives import Ranks


@dataclass
class ScoringBatch:
    tokens: Ids  # the whole split
    text_sha256: str
    spans: Spans


@dataclass
class ScoringBatches:
    """Lightning would take a plain list for a list of loaders."""

    batches: list[ScoringBatch]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[ScoringBatch]:
        return iter(self.batches)


@dataclass(frozen=True)
class Figure:
    loss: float
    tokens: int
    log_probs: LogProbs | None  # if the whole split was scored
    text_sha256: str


class Tally:
    def __init__(self) -> None:
        self._scored: list[tuple[Ids, LogProbs]] = []
        self._size, self._text_sha256 = 0, ""

    def add(self, model: SpanModel, batch: ScoringBatch) -> None:
        self._size, self._text_sha256 = len(batch.tokens), batch.text_sha256
        if len(batch.spans):
            start_id = model.tokenizer.start_id
            self._scored.append(score_spans(model, batch.tokens, batch.spans, start_id))

    def total(self, ranks: Ranks) -> Figure:
        nats = -sum(values.sum(dtype=np.float64) for _, values in self._scored)
        tokens = sum(len(values) for _, values in self._scored)
        nats, tokens = ranks.sum(torch.tensor([nats, tokens], dtype=torch.float64)).tolist()
        log_probs = None
        if tokens == self._size:
            log_probs = np.zeros(self._size, np.float32)
            for positions, values in self._scored:
                log_probs[positions] = values
            log_probs = ranks.sum(torch.from_numpy(log_probs)).numpy()
        return Figure(nats / tokens, int(tokens), log_probs, self._text_sha256)
