"""A validation or test text, with what decides its loss besides the model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from heldout.data.corpus import Corpus
from heldout.data.documents import DocumentText
from heldout.data.tokenizers.base import Tokenizer
from heldout.scoring.blocks import slice_edges, tokens_in
from heldout.scoring.model import Ids, LogProbs, Mask
from heldout.scoring.scorer import (
    END,
    FIRST,
    Spans,
    batch_spans,
    make_scores,
    plan_spans,
    score_sequences,
    score_spans,
)
from heldout.scoring.scores import Scores, SourceRange, find_source_ranges, require_enough


@dataclass(frozen=True)
class HeldOut:
    text: DocumentText
    tokens: Ids
    tokenizer: Tokenizer
    repeats: Mask | None  # [bytes], which are left out; None if every token counts

    @staticmethod
    def of(corpus: Corpus, split: str = "validation") -> "HeldOut":
        """Return a split, or refuse it if too little of it is new."""
        require_enough(repeats := corpus.repeats(split), f"The {split} text")
        text, tokenizer = corpus.splits[split], corpus.tokenizer
        return HeldOut(text.read(), text.tokens(tokenizer), tokenizer, repeats)

    @cached_property
    def counted(self) -> Mask:  # [tokens]
        if self.repeats is None or not self.repeats.any():
            return np.ones(len(self.tokens), bool)
        return ~tokens_in(self.repeats, self._byte_lengths)

    @cached_property
    def _byte_lengths(self) -> Ids:
        return self.tokenizer.byte_lengths(self.text, self.tokens)

    @cached_property
    def _penalties(self) -> LogProbs | None:
        return self.tokenizer.unknown_penalties(self.text, self.tokens)

    def counted_scores(self, positions: Ids, log_probs: LogProbs) -> tuple[Ids, LogProbs]:
        """Return those of a model's log-probabilities that count, as they enter the loss."""
        counts = self.counted[positions]
        positions, log_probs = positions[counts], log_probs[counts]
        return positions, log_probs + (0 if self._penalties is None else self._penalties[positions])

    def loss(self, log_probs: LogProbs) -> float:
        _, counted = self.counted_scores(np.arange(len(log_probs)), log_probs)
        return -float(counted.mean(dtype=np.float64))

    def counted_spans(self, spans: Spans) -> Spans:
        """Return the spans that score a token which counts, each beginning to score at one."""
        if self.counted.all():
            return spans
        positions, spans = np.append(np.flatnonzero(self.counted), len(self.tokens)), spans.copy()
        spans[:, FIRST] = positions[np.searchsorted(positions, spans[:, FIRST])]
        return np.asarray(spans[spans[:, FIRST] < spans[:, END]])

    def source_ranges(self) -> list[SourceRange]:
        if not (source_ends := self.text.sources):  # which spares a long text its byte lengths
            return []
        return find_source_ranges(source_ends, self.tokens, self._byte_lengths, self.tokenizer)

    @cached_property
    def source_blocks(self) -> dict[str, Ids]:
        """For each source, the token at which each block of its bootstrap starts.

        They are the blocks of `Scores.by_source`, so the logged intervals equal the final ones.
        """
        blocks = {}
        for source in self.source_ranges():
            start, end = source.byte_start, source.byte_end
            units = [each - start for each in self.text.unit_ends]
            left_out = None if self.repeats is None else self.repeats[start:end]
            edges, _ = slice_edges([end - start], units, left_out)
            ends = source.own_byte_ends(np.cumsum(self._byte_lengths, dtype=np.int64))
            starts = np.searchsorted(ends, edges[1:-1], side="right")
            blocks[source.name] = source.token_start + np.append(0, starts)
        return blocks

    def scores(self, model: Any, log_probs: LogProbs | None = None) -> Scores:
        """Score the text. Training may have found its `log_probs`, with NaN for skipped repeats."""
        window, stride = model.window, model.stride
        if log_probs is None:
            [log_probs] = score_sequences(model, [self.tokens], window, stride)
        elif len(missing := np.flatnonzero(np.isnan(log_probs))):
            found, spans = log_probs.copy(), plan_spans([len(log_probs)], window, stride)
            needed = np.unique(np.searchsorted(spans[:, END], missing, side="right"))
            for batch in batch_spans(spans[needed], model.batch_tokens):
                positions, values = score_spans(model, self.tokens, batch, self.tokenizer.start_id)
                found[positions] = values
            log_probs = np.where(self.counted, log_probs, found)
        scores = make_scores(model, self.text, self.tokens, log_probs, window, stride)
        return scores.with_repeats(self.repeats, leave_out=True)
