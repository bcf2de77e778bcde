"""Scores many short texts, each on its own, and gives rows for them, their tokens or words."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heldout.scoring.model import Ids, LanguageModel, LogProbs, TextCodec
from heldout.scoring.scorer import Window, choose_window, score_sequences
from heldout.scoring.scores import exp
from heldout.support.errors import HeldoutError

Row = dict[str, Any]

METRICS = (
    *("tokens", "nats", "perplexity", "unknown_tokens", "zero_probability_tokens"),
    *("bits", "bits_per_byte"),
)
_NATS_PER_BIT = math.log(2)


class Item(NamedTuple):
    """`ids` are those of the prefix and the text together."""

    prefix: str
    text: str
    ids: Ids
    first: int  # the first of them that is scored
    log_probs: LogProbs  # of the scored ones
    tokenizer: TextCodec
    # Over the scored tokens.
    nats: float
    unknown: int
    impossible: int
    straddle: str  # the end of the prefix, where the first scored token begins inside it

    def row(self) -> Row:
        prefix, text, ids, _, log_probs, tokenizer, nats, unknown, impossible, straddle = self
        is_exact = not unknown and tokenizer.is_lossless(prefix + text, ids)
        size = len((straddle + text).encode()) if is_exact else 0
        return _row(text.removesuffix("\n"), nats, len(log_probs), unknown, impossible, size)

    def token_rows(self) -> Iterator[Row]:
        content, lengths = self._scored_bytes()
        exact, pieces = self._is_lossless(), token_texts(content, lengths)
        for index, (piece, size) in enumerate(zip(pieces, lengths.tolist(), strict=True)):
            yield self._part(piece, index, index + 1, size * exact)

    def word_rows(self) -> Iterator[Row]:
        """A word has the white space before it. What follows the last is a row with no text."""
        content, lengths = self._scored_bytes()
        words = re.findall(r"\s*+\S+", content.decode().rstrip())
        word_ends = np.cumsum([len(word.encode()) for word in words], dtype=np.int64)
        ends = np.cumsum(lengths, dtype=np.int64)
        # A token with no bytes of its own ends a character that the one before it began.
        owners = np.searchsorted(word_ends, ends - np.maximum(1, lengths), side="right")
        edges = np.searchsorted(owners, np.arange(len(words) + 2)).tolist()
        offsets, exact = [0, *ends.tolist()], self._is_lossless()
        for index, word in enumerate([*words, ""]):
            low, high = edges[index], edges[index + 1]
            spelled = content[offsets[low] : offsets[high]].decode(errors="ignore")
            if len(spelled.split()) > 1:
                raise HeldoutError(
                    f"One of this model's tokens spans two words, in {spelled!r}, so they have no "
                    "figures of their own. Use --per token."
                )
            if high > low:
                size = (offsets[high] - offsets[low]) * exact
                number = {"word": index + 1 if word else None}
                yield number | self._part(word.strip(), low, high, size)

    def _part(self, text: str, low: int, high: int, size: int) -> Row:
        log_probs = self.log_probs[low:high].tolist()
        unknown = self.ids[self.first + low : self.first + high].tolist()
        counts = high - low, unknown.count(self.tokenizer.unknown_id), log_probs.count(-math.inf)
        return _row(text, 0.0 - sum(log_probs), *counts, size)

    def _scored_bytes(self) -> tuple[bytes, Ids]:
        """From the start of a character, which the first token may lie inside."""
        lengths = self.tokenizer.byte_lengths(self.prefix + self.text, self.ids).astype(np.int64)
        before, content = (self.prefix + self.text).encode(), (self.straddle + self.text).encode()
        lengths[self.first : self.first + 1] += (
            lengths[: self.first].sum() - len(before) + len(content)
        )
        return content, lengths[self.first :]

    def _is_lossless(self) -> bool:
        return not self.unknown and self.tokenizer.is_lossless(self.prefix + self.text, self.ids)


def _row(text: str, nats: float, tokens: int, unknown: int, impossible: int, size: int) -> Row:
    """`size` is 0 where the tokens do not spell out the bytes."""
    return {
        "tokens": tokens,
        "nats": nats,
        "perplexity": exp(nats / tokens) if tokens else None,
        "unknown_tokens": unknown,
        "zero_probability_tokens": impossible,
        "bits": nats / _NATS_PER_BIT,
        "bits_per_byte": nats / _NATS_PER_BIT / size if size else None,
        "text": text,
    }


def score_items(
    model: LanguageModel,
    texts: Sequence[str],
    window: Window = None,
    stride: int | None = None,
    batch_size: int | None = None,
    prefixes: Sequence[str] | None = None,
) -> list[Item]:
    """A prefix is joined to its text as it is. It is context, and is not scored."""
    if not texts:
        return []
    tokenizer, prefixes = model.tokenizer, prefixes or [""] * len(texts)
    sequences = tokenizer.encode_each([a + b for a, b in zip(prefixes, texts, strict=True)])
    window, stride = choose_window(model, window, stride, max(1, *map(len, sequences)))
    log_probs = score_sequences(model, sequences, window, stride, batch_size)
    scored, firsts, straddles = list(sequences), [0] * len(texts), [""] * len(texts)
    for index, prefix in enumerate(prefixes):
        if prefix:
            first, straddles[index] = _join(tokenizer, prefix, texts[index], sequences[index])
            firsts[index], scored[index] = first, sequences[index][first:]
            log_probs[index] = log_probs[index][first:]
    # Summed for all items at once, since a call to NumPy costs more than a line of n-grams.
    lengths = np.array(list(map(len, scored)))
    starts, flat = (np.cumsum(lengths) - lengths)[lengths > 0], np.concatenate(log_probs)

    def sums(values: NDArray[Any], dtype: type) -> list[Any]:
        totals: NDArray[Any] = np.zeros(len(texts), dtype)
        totals[lengths > 0] = np.add.reduceat(values, starts, dtype=dtype)
        return list(totals.tolist())

    unknown_id = -1 if tokenizer.unknown_id is None else tokenizer.unknown_id
    nats, impossible = sums(0 - flat, np.float64), sums(flat == -np.inf, np.int32)
    unknown = sums(np.concatenate(scored) == unknown_id, np.int32)
    parts = prefixes, texts, sequences, firsts, log_probs, [tokenizer] * len(texts)
    return list(map(Item._make, zip(*parts, nats, unknown, impossible, straddles, strict=True)))


def _join(tokenizer: TextCodec, prefix: str, text: str, ids: Ids) -> tuple[int, str]:
    """The first token that reaches past the prefix, and what it holds of the prefix."""
    ends, content = np.cumsum(tokenizer.byte_lengths(prefix + text, ids)), prefix.encode()
    first = int(np.searchsorted(ends, len(content), side="right"))
    start = int(ends[first - 1]) if first else 0
    whole_characters = len(content[:start].decode(errors="ignore"))
    return first, prefix[whole_characters:] if first < len(ids) else ""


def token_texts(content: bytes, byte_lengths: Ids, start: int = 0) -> Iterator[str]:
    """Each token's part of the text. A character made of several tokens goes to the last."""

    def character_start(offset: int) -> int:
        while offset < len(content) and content[offset] & 0xC0 == 0x80:  # a continuation byte
            offset -= 1
        return offset

    offsets = map(character_start, accumulate(byte_lengths.tolist(), initial=start))
    return (content[low:high].decode() for low, high in pairwise(offsets))
