"""Scores many short texts, each on its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from heldout.scoring.model import Ids, LanguageModel, LogProbs, TextCodec
from heldout.scoring.scorer import Window, choose_window, score_sequences
from heldout.scoring.scores import exp


@dataclass(frozen=True)
class Item:
    text: str
    ids: Ids
    log_probs: LogProbs
    tokenizer: TextCodec

    def row(self) -> dict[str, Any]:
        nats, tokens = 0.0 - float(self.log_probs.sum(dtype=np.float64)), len(self.ids)
        return {
            "tokens": tokens,
            "nats": nats,
            "perplexity": exp(nats / tokens) if tokens else None,
            "unknown_tokens": self.ids.tolist().count(self.tokenizer.unknown_id),
            "zero_probability_tokens": int(np.isneginf(self.log_probs).sum()),
            "text": self.text.removesuffix("\n"),
        }

    def token_rows(self) -> Iterator[dict[str, Any]]:
        lengths = self.tokenizer.byte_lengths(self.text, self.ids)
        pieces = token_texts(self.text.encode(), lengths)
        for token, log_prob, piece in zip(
            self.ids.tolist(), self.log_probs.tolist(), pieces, strict=True
        ):
            yield {
                "tokens": 1,
                "nats": 0.0 - log_prob,
                "perplexity": exp(-log_prob),
                "unknown_tokens": int(token == self.tokenizer.unknown_id),
                "zero_probability_tokens": int(log_prob == -np.inf),
                "text": piece,
            }


def score_items(
    model: LanguageModel,
    texts: Sequence[str],
    window: Window = None,
    stride: int | None = None,
    batch_size: int | None = None,
) -> list[Item]:
    if not texts:
        return []
    sequences = [model.tokenizer.encode(text) for text in texts]
    window, stride = choose_window(model, window, stride, max(1, *map(len, sequences)))
    scored = score_sequences(model, sequences, window, stride, batch_size)
    return [Item(*each, model.tokenizer) for each in zip(texts, sequences, scored, strict=True)]


def token_texts(content: bytes, byte_lengths: Ids, start: int = 0) -> Iterator[str]:
    """Each token's part of the text. A character made of several tokens goes to the last."""

    def character_start(offset: int) -> int:
        while offset < len(content) and content[offset] & 0xC0 == 0x80:  # a continuation byte
            offset -= 1
        return offset

    offsets = map(character_start, accumulate(byte_lengths.tolist(), initial=start))
    return (content[low:high].decode() for low, high in pairwise(offsets))
