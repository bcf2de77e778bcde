"""Scores many short texts, each alone, and makes a row for each text, token or word."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heldout.data.tokenizers.base import Tokenizer
from heldout.scoring.model import Ids, LanguageModel, LogProbs
from heldout.scoring.scorer import Window, choose_window, score_sequences
from heldout.scoring.scores import exp
from heldout.scoring.token_text import is_inside_character, token_ends, token_texts
from heldout.support.errors import HeldoutError

Row = dict[str, Any]

METRICS = (
    *("tokens", "nats", "perplexity", "unknown_tokens", "zero_probability_tokens"),
    *("bits", "bits_per_byte"),
)
_NATS_PER_BIT = math.log(2)


class ScoredItem(NamedTuple):
    """One line or document, scored after a prefix that is only context."""

    prefix: str
    text: str
    ids: Ids  # of the prefix and the text, tokenized together
    first_scored: int  # the index in `ids` of the first token that reaches into the text
    log_probs: LogProbs  # of ids[first_scored:]
    tokenizer: Tokenizer
    # Totals over the scored tokens.
    nats: float
    unknown_tokens: int
    zero_probability_tokens: int
    scored_prefix: str  # the end of the prefix, if the first scored token begins inside it

    def row(self) -> Row:
        """Return the row for the whole text."""
        prefix, text, ids, _, log_probs, tokenizer, nats, unknown, zeros, scored_prefix = self
        is_lossless = not unknown and tokenizer.is_lossless(prefix + text, ids)
        size = len((scored_prefix + text).encode()) if is_lossless else 0
        return _row(text.removesuffix("\n"), nats, len(log_probs), unknown, zeros, size)

    def token_rows(self) -> Iterator[Row]:
        """Yield a row for each token. A split character is in the text of its last token."""
        content, lengths = self._scored_bytes()
        is_lossless, is_ascii, end = self._is_lossless(), content.isascii(), 0
        for index, text in enumerate(token_texts(content, lengths)):
            start, end = end, end + int(lengths[index])
            is_whole = is_ascii or not any(is_inside_character(content, i) for i in (start, end))
            size = len(text.encode()) if is_lossless and is_whole else 0
            yield self._row_of_tokens(text, index, index + 1, size)

    def word_rows(self) -> Iterator[Row]:
        """Yield a row for each word, which sums its tokens and the white space before it.

        The white space after the last word has a row with no text.
        """
        content, lengths = self._scored_bytes()
        whole = self.tokenizer.without_bounds(self.prefix + self.text).encode()
        content = whole[len(whole) - len(content) :]
        words = re.findall(r"\s*+\S+", content.decode().rstrip())
        word_ends = np.cumsum([len(word.encode()) for word in words], dtype=np.int64)
        ends = np.cumsum(lengths, dtype=np.int64)
        # A token with no bytes of its own continues a character that the one before it began.
        word_of_token = np.searchsorted(word_ends, ends - np.maximum(1, lengths), side="right")
        first_tokens = np.searchsorted(word_of_token, np.arange(len(words) + 2)).tolist()
        offsets, is_lossless = [0, *ends.tolist()], self._is_lossless()
        for index, word in enumerate([*words, ""]):
            low, high = first_tokens[index], first_tokens[index + 1]
            covered = content[offsets[low] : offsets[high]].decode(errors="ignore")
            if len(covered.split()) > 1:
                raise HeldoutError(
                    f"One of this model's tokens spans two words, in {covered!r}, so they have no "
                    "surprisal of their own. Use --per token."
                )
            if high > low:
                size = (offsets[high] - offsets[low]) * is_lossless
                number = {"word": index + 1 if word else None}
                yield number | self._row_of_tokens(word.strip(), low, high, size)

    def _row_of_tokens(self, text: str, low: int, high: int, size: int) -> Row:
        log_probs = self.log_probs[low:high].tolist()
        ids = self.ids[self.first_scored + low : self.first_scored + high].tolist()
        counts = high - low, ids.count(self.tokenizer.unknown_id), log_probs.count(-math.inf)
        return _row(text, 0.0 - sum(log_probs), *counts, size)

    def _scored_bytes(self) -> tuple[bytes, Ids]:
        """Return the bytes that the scored tokens cover, and how many of them each token has.

        The bytes begin with a whole character, even if the first token begins inside it.
        """
        whole, content = self.prefix + self.text, (self.scored_prefix + self.text).encode()
        ends = token_ends(self.tokenizer, whole, self.ids)[self.first_scored :]
        offsets = np.concatenate([[len(whole.encode()) - len(content)], ends])
        return content, offsets[1:] - offsets[:-1]

    def _is_lossless(self) -> bool:
        whole = self.prefix + self.text
        return not self.unknown_tokens and self.tokenizer.is_lossless(whole, self.ids)


def _row(text: str, nats: float, tokens: int, unknown: int, zeros: int, size: int) -> Row:
    """Return a row. `size` is in bytes, and 0 if the tokens do not decode to the text exactly."""
    return {
        "tokens": tokens,
        "nats": nats,
        "perplexity": exp(nats / tokens) if tokens else None,
        "unknown_tokens": unknown,
        "zero_probability_tokens": zeros,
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
) -> list[ScoredItem]:
    """Score each text alone. Its prefix is joined to it with no space, and is not scored."""
    if not texts:
        return []
    tokenizer, prefixes = model.tokenizer, prefixes or [""] * len(texts)
    wholes = [a + b for a, b in zip(prefixes, texts, strict=True)]
    sequences = tokenizer.encode_each(wholes)
    window, stride = choose_window(model, window, stride, max(1, *map(len, sequences)))
    log_probs = score_sequences(model, sequences, window, stride, batch_size)
    unknown_id = -1 if tokenizer.unknown_id is None else tokenizer.unknown_id
    # All texts are asked about at once, as the lines of one text.
    ends = np.cumsum(list(map(len, sequences)))[:-1]
    joined = np.insert(np.concatenate(sequences), ends, tokenizer.start_id)
    if (penalties := tokenizer.unknown_penalties("\n".join(wholes), joined)) is not None:
        offsets = [0, *(ends + np.arange(1, len(texts))).tolist()]
        log_probs = [e + penalties[i : i + len(e)] for e, i in zip(log_probs, offsets, strict=True)]
    scored_ids, firsts, scored_prefixes = list(sequences), [0] * len(texts), [""] * len(texts)
    for index, prefix in enumerate(prefixes):
        if prefix:
            ids = sequences[index]
            first, scored_prefixes[index] = _first_after(tokenizer, prefix, texts[index], ids)
            firsts[index], scored_ids[index] = first, ids[first:]
            log_probs[index] = log_probs[index][first:]
    # Summed for all items at once, since one NumPy call costs more than an n-gram's whole line.
    lengths = np.array(list(map(len, scored_ids)))
    starts, flat = (np.cumsum(lengths) - lengths)[lengths > 0], np.concatenate(log_probs)

    def sums(values: NDArray[Any], dtype: type) -> list[Any]:
        totals: NDArray[Any] = np.zeros(len(texts), dtype)
        totals[lengths > 0] = np.add.reduceat(values, starts, dtype=dtype)
        return list(totals.tolist())

    nats, zeros = sums(0 - flat, np.float64), sums(flat == -np.inf, np.int32)
    unknown = sums(np.concatenate(scored_ids) == unknown_id, np.int32)
    fields = prefixes, texts, sequences, firsts, log_probs, [tokenizer] * len(texts)
    columns = zip(*fields, nats, unknown, zeros, scored_prefixes, strict=True)
    return list(map(ScoredItem._make, columns))


def _first_after(tokenizer: Tokenizer, prefix: str, text: str, ids: Ids) -> tuple[int, str]:
    """Return the index of the first token that ends after the prefix, and its part of it."""
    ends, content = token_ends(tokenizer, prefix + text, ids), prefix.encode()
    first = int(np.searchsorted(ends, len(content), side="right"))
    start = int(ends[first - 1]) if first else 0
    whole_characters = len(content[:start].decode(errors="ignore"))
    return first, prefix[whole_characters:] if first < len(ids) else ""
