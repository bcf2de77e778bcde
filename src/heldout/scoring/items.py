"""Scores many short texts, each alone, and makes a row for each text, token or word."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from operator import add
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heldout.data.tokenizers.base import Packed, Tokenizer
from heldout.scoring.model import Ids, LanguageModel, LogProbs, Mask
from heldout.scoring.scorer import Window, choose_window, score_sequences
from heldout.scoring.scores import exp
from heldout.scoring.token_text import is_inside_character, token_ends, token_texts
from heldout.support.errors import HeldoutError

Row = dict[str, Any]

_NATS_PER_BIT = math.log(2)


class ScoredItem(NamedTuple):
    """One line or document, scored after a prefix that is only context."""

    prefix: str
    text: str
    ids: Ids  # of the prefix and the text, tokenized together
    first_scored: int  # the index in `ids` of the first token that reaches into the text
    log_probs: LogProbs  # of ids[first_scored:]
    tokenizer: Tokenizer
    scored_prefix: str  # the end of the prefix, if the first scored token begins inside it
    is_lossless: bool

    def token_rows(self, place: Row) -> list[Row]:
        """Return a row for each token. A split character is in the text of its last token."""
        content, offsets = self._scored_bytes()
        texts = list(token_texts(content, np.diff(offsets)))
        is_whole = np.array([not is_inside_character(content, each) for each in offsets.tolist()])
        sizes = np.array([len(text.encode()) for text in texts]) * (is_whole[:-1] & is_whole[1:])
        return self._rows(repeat(place), texts, sizes, np.arange(len(offsets)))

    def word_rows(self, place: Row) -> list[Row]:
        """Return a row for each word, which sums its tokens and the white space before it.

        The white space after the last word has a row with no text.
        """
        content, offsets = self._scored_bytes()
        whole = self.tokenizer.without_bounds(self.prefix + self.text).encode()
        content = whole[len(whole) - len(content) :]
        words = re.findall(r"\s*+\S+", content.decode().rstrip())
        word_ends = np.cumsum([len(word.encode()) for word in words], dtype=np.int64)
        # A token with no bytes of its own continues a character that the one before it began.
        word_of_token = word_ends.searchsorted(np.minimum(offsets[:-1], offsets[1:] - 1), "right")
        bounds = np.searchsorted(word_of_token, np.arange(len(words) + 2))
        for start, end in pairwise(offsets[bounds].tolist()):
            if len((covered := content[start:end].decode(errors="ignore")).split()) > 1:
                raise HeldoutError(
                    f"One of this model's tokens spans two words, in {covered!r}, so they have no "
                    "surprisal of their own. Use --per token."
                )
        places = (place | {"word": number} for number in [*range(1, len(words) + 1), None])
        rows = self._rows(places, [*map(str.strip, words), ""], np.diff(offsets[bounds]), bounds)
        return [row for row in rows if row["tokens"]]

    def _rows(self, places: Iterable[Row], texts: list[str], sizes: Ids, bounds: Ids) -> list[Row]:
        ids, spans = self.ids[self.first_scored :], np.c_[bounds[:-1], bounds[1:]]
        is_unknown, sizes = ids == self.tokenizer.unknown_id, sizes * self.is_lossless
        return _rows(places, texts, sizes.tolist(), self.log_probs, is_unknown, spans)

    def _scored_bytes(self) -> tuple[bytes, Ids]:
        """Return the bytes that the scored tokens cover, and the tokens' bounds [tokens + 1].

        The bytes begin with a whole character, even if the first token begins inside it.
        """
        whole, content = self.prefix + self.text, (self.scored_prefix + self.text).encode()
        ends = token_ends(self.tokenizer, whole, self.ids)[self.first_scored :]
        return content, np.append(0, ends - (len(whole.encode()) - len(content)))


@dataclass(frozen=True)
class ScoredItems:
    """Many `ScoredItem`s as columns, since an n-gram scores a line faster than one is made."""

    prefixes: Sequence[str]
    texts: Sequence[str]
    ids: Packed
    first_scored: Ids
    log_probs: Packed  # of all `ids`
    tokenizer: Tokenizer
    scored_prefixes: Sequence[str]
    is_lossless: Sequence[bool]

    def __getitem__(self, index: int) -> ScoredItem:
        first = int(self.first_scored[index])
        return ScoredItem(
            *(self.prefixes[index], self.texts[index], self.ids[index]),
            *(first, self.log_probs[index][first:], self.tokenizer),
            *(self.scored_prefixes[index], self.is_lossless[index]),
        )

    def rows(self, places: Iterable[Row]) -> list[Row]:
        """Return a row for each whole text."""
        columns = zip(self.scored_prefixes, self.texts, self.is_lossless, strict=True)
        sizes = [is_lossless and len((a + b).encode()) for a, b, is_lossless in columns]
        texts, bounds = [text.removesuffix("\n") for text in self.texts], self.ids.bounds
        is_unknown = self.ids.values == self.tokenizer.unknown_id
        spans = np.c_[bounds[:-1] + self.first_scored, bounds[1:]]
        return _rows(places, texts, sizes, self.log_probs.values, is_unknown, spans)


def _rows(
    places: Iterable[Row],
    texts: Iterable[str],
    sizes: Iterable[int],
    log_probs: LogProbs,
    is_unknown: Mask,
    spans: Ids,
) -> list[Row]:
    """Return a row for each of the spans [rows, 2] of tokens, which begins with its place.

    A size is in bytes, and 0 if the tokens do not decode to the text exactly.
    """
    counts = spans[:, 1] - spans[:, 0]

    def sums(values: NDArray[Any], dtype: type) -> Any:
        totals = np.add.reduceat(np.append(values, False), spans.ravel(), dtype=dtype)[::2]
        return np.where(counts > 0, totals, 0).tolist()

    totals = sums(0 - log_probs, np.float64), sums(is_unknown, int), sums(log_probs == -np.inf, int)
    columns = zip(places, texts, sizes, counts.tolist(), *totals, strict=False)
    return [
        {
            **place,
            "tokens": tokens,
            "nats": nats,
            "perplexity": exp(nats / tokens) if tokens else None,
            "unknown_tokens": unknown,
            "zero_probability_tokens": zeros,
            "bits": nats / _NATS_PER_BIT,
            "bits_per_byte": nats / _NATS_PER_BIT / size if size else None,
            "text": text,
        }
        for place, text, size, tokens, nats, unknown, zeros in columns
    ]


def score_items(
    model: LanguageModel,
    texts: Sequence[str],
    window: Window = None,
    stride: int | None = None,
    batch_size: int | None = None,
    prefixes: Sequence[str] | None = None,
) -> ScoredItems:
    """Score each text alone. Its prefix is joined to it with no space, and is not scored."""
    tokenizer, prefixes = model.tokenizer, prefixes or [""] * len(texts)
    ids, is_lossless, penalties = tokenizer.encode_for_scoring([*map(add, prefixes, texts)])
    window, stride = choose_window(model, window, stride, int(np.diff(ids.bounds).max(initial=1)))
    log_probs = score_sequences(model, ids, window, stride, batch_size)
    if penalties is not None:
        log_probs.values = log_probs.values + penalties
    firsts, overlaps = np.zeros(len(texts), int), [""] * len(texts)
    for index, prefix in enumerate(prefixes):
        if prefix:
            firsts[index], overlaps[index] = _first_after(
                tokenizer, prefix, texts[index], ids[index]
            )
    return ScoredItems(prefixes, texts, ids, firsts, log_probs, tokenizer, overlaps, is_lossless)


def _first_after(tokenizer: Tokenizer, prefix: str, text: str, ids: Ids) -> tuple[int, str]:
    """Return the index of the first token that ends after the prefix, and its part of it."""
    ends, content = token_ends(tokenizer, prefix + text, ids), prefix.encode()
    first = int(np.searchsorted(ends, len(content), side="right"))
    start = int(ends[first - 1]) if first else 0
    whole_characters = len(content[:start].decode(errors="ignore"))
    return first, prefix[whole_characters:] if first < len(ids) else ""
