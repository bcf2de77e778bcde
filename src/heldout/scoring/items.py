"""Scores many short texts, each alone, and makes a row for each text, token or word."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import compress, count, pairwise, repeat
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heldout.data.tokenizers.base import Tokenizer
from heldout.scoring.model import Ids, LanguageModel
from heldout.scoring.scorer import Window, choose_window, score_sequences
from heldout.scoring.scores import exp
from heldout.scoring.token_text import is_inside_character, token_ends, token_texts
from heldout.support.errors import HeldoutError

Row = dict[str, Any]

_NATS_PER_BIT = math.log(2)


class ScoredTexts:
    """Scores each text alone. Its prefix is joined to it with no space, and is only context.

    The results lie end to end, since a NumPy call takes about as long as an n-gram's whole line.
    """

    def __init__(
        self,
        model: LanguageModel,
        texts: Sequence[str],
        prefixes: Sequence[str],
        window: Window = None,
        stride: int | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.tokenizer, self.texts = model.tokenizer, texts
        self.wholes = list(map(add, prefixes, texts))
        self.ids, self._is_lossless, penalties = self.tokenizer.encode_for_scoring(self.wholes)
        longest = int(np.diff(self.ids.bounds).max(initial=1))
        window, stride = choose_window(model, window, stride, longest)
        self.log_probs = score_sequences(model, self.ids, window, stride, batch_size)
        if penalties is not None:
            self.log_probs.values += penalties
        # The index of each text's first token, and the end of the prefix if that begins inside it.
        self.firsts, self.overlaps = [0] * len(texts), [""] * len(texts)
        for at in compress(count(), prefixes):
            found = _first_after(self.tokenizer, prefixes[at], texts[at], self.ids[at])
            self.firsts[at], self.overlaps[at] = found

    def rows(self, places: Iterable[Row]) -> list[Row]:
        """Return a row for each whole text."""
        columns = zip(self.overlaps, self.texts, self._is_lossless, strict=True)
        sizes = [is_lossless and len((a + b).encode()) for a, b, is_lossless in columns]
        texts, bounds = [text.removesuffix("\n") for text in self.texts], self.ids.bounds
        return self._rows(places, texts, sizes, bounds[:-1] + self.firsts, bounds[1:])

    def token_rows(self, at: int, place: Row) -> list[Row]:
        """Return a row for each token of a text. A split character is in its last token's row."""
        content, offsets = self._scored_bytes(at)
        texts = list(token_texts(content, np.diff(offsets)))
        is_whole = np.array([not is_inside_character(content, each) for each in offsets.tolist()])
        sizes = np.array([len(text.encode()) for text in texts]) * (is_whole[:-1] & is_whole[1:])
        return self._part_rows(at, repeat(place), texts, sizes, np.arange(len(offsets)))

    def word_rows(self, at: int, place: Row) -> list[Row]:
        """Return a row for each word of a text, which sums its tokens and the space before it.

        The white space after the last word has a row with no text.
        """
        content, offsets = self._scored_bytes(at)
        whole = self.tokenizer.without_bounds(self.wholes[at]).encode()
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
        texts, sizes = [*map(str.strip, words), ""], np.diff(offsets[bounds])
        return [row for row in self._part_rows(at, places, texts, sizes, bounds) if row["tokens"]]

    def _scored_bytes(self, at: int) -> tuple[bytes, Ids]:
        """Return the bytes that a text's scored tokens cover, and their bounds [tokens + 1].

        The bytes begin with a whole character, even if the first token begins inside it.
        """
        whole, content = self.wholes[at], (self.overlaps[at] + self.texts[at]).encode()
        ends = token_ends(self.tokenizer, whole, self.ids[at])[self.firsts[at] :]
        return content, np.append(0, ends - (len(whole.encode()) - len(content)))

    def _part_rows(
        self, at: int, places: Iterable[Row], texts: list[str], sizes: Ids, bounds: Ids
    ) -> list[Row]:
        first = self.ids.bounds[at] + self.firsts[at]
        sizes, bounds = sizes * self._is_lossless[at], first + bounds
        return self._rows(places, texts, sizes.tolist(), bounds[:-1], bounds[1:]) if texts else []

    def _rows(
        self, places: Iterable[Row], texts: list[str], sizes: Sequence[int], starts: Ids, ends: Ids
    ) -> list[Row]:
        """Return a row for each range of tokens. A size is in bytes, or 0 if it is not lossless."""
        span, edges = slice(starts[0], ends[-1]), np.array([starts, ends]).T.ravel() - starts[0]

        def sums(values: NDArray[Any], dtype: type) -> Any:
            totals = np.add.reduceat(np.append(values, False), edges, dtype=dtype)[::2]
            return np.where(ends > starts, totals, 0).tolist()

        losses, unknown_id = 0 - self.log_probs.values[span], self.tokenizer.unknown_id
        is_unknown = self.ids.values[span] == (-1 if unknown_id is None else unknown_id)
        totals = sums(losses, float), sums(is_unknown, int), sums(losses == np.inf, int)
        columns = zip(places, texts, sizes, (ends - starts).tolist(), *totals, strict=False)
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


def _first_after(tokenizer: Tokenizer, prefix: str, text: str, ids: Ids) -> tuple[int, str]:
    """Return the index of the first token that ends after the prefix, and its part of it."""
    ends, content = token_ends(tokenizer, prefix + text, ids), prefix.encode()
    first = int(np.searchsorted(ends, len(content), side="right"))
    start = int(ends[first - 1]) if first else 0
    whole_characters = len(content[:start].decode(errors="ignore"))
    return first, prefix[whole_characters:] if first < len(ids) else ""
