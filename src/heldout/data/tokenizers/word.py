"""The word tokenizer."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat

import numpy as np
import tokenizers

from heldout.data.files.text import require_record_fits
from heldout.data.tokenizers.base import Ids, Tokenizer
from heldout.data.tokenizers.word_index import WordIndex

UNKNOWN = "<unk>"
# The word tokenizer's <eos>. No typed word can hold white space, so none can collide with it.
LINE_END = "\n"
_CHARACTERS_PER_TYPE = 10  # of the vocabulary; on a longer text, building a `WordIndex` pays off


def split_words(text: str) -> list[str]:
    """Return the text's words, with LINE_END for each newline."""
    first, *lines = text.split("\n")
    words = first.split()
    for line in lines:
        words.append(LINE_END)
        words += line.split()
    return words


def cut_between_words(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the same text in chunks that are cut only at white space."""
    pending: list[str] = []
    for chunk in filter(None, chunks):
        tail = "" if chunk[-1].isspace() else chunk.rsplit(None, 1)[-1]
        if len(tail) < len(chunk):
            yield "".join([*pending, chunk[: len(chunk) - len(tail)]])
            pending = []
        pending.append(tail)
        require_record_fits(sum(map(len, pending)))
    yield "".join(pending)


class WordTokenizer(Tokenizer):
    """Splits on white space and adds a token for each line end, as the WikiText papers do."""

    kind = "word"

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__(backend)
        self.unknown_id = self.vocabulary[UNKNOWN]

    def encode(self, text: str) -> Ids:
        words = split_words(text)
        ids = map(self.vocabulary.get, words, repeat(self.vocabulary[UNKNOWN]))
        return np.fromiter(ids, np.int32, len(words))

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        is_worth_an_index = sum(map(len, texts)) > _CHARACTERS_PER_TYPE * self.size
        return self._index.encode_each(texts) if is_worth_an_index else super().encode_each(texts)

    @cached_property
    def _index(self) -> WordIndex:
        return WordIndex(self.vocabulary, self.pieces, self.vocabulary[UNKNOWN])

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        characters = 0
        for chunk in cut_between_words(chunks):
            characters += len(chunk)
            is_long = characters > _CHARACTERS_PER_TYPE * self.size
            yield self._index.encode_each([chunk])[0] if is_long else self.encode(chunk)

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.pieces[i] for i in ids).replace(" \n", "\n").replace("\n ", "\n")

    def byte_lengths(self, text: str, ids: Ids) -> Ids:
        # Each token takes the spaces before it. The look-behind keeps a long run of spaces at the
        # end of the text from being tried at every position.
        matches = re.finditer(r"(?<![^\S\n])[^\S\n]*+(?:\n|\S+)", text)
        return np.fromiter((len(match[0].encode()) for match in matches), np.uint32, len(ids))

    def is_lossless(self, text: str, ids: Ids) -> bool:
        is_single_spaced = not text.startswith(" ") and all(
            " ".join(e.split()) == e for e in text.split("\n")
        )
        return is_single_spaced and self.unknown_id not in ids
