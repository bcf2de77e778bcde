"""The byte-level BPE tokenizer."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import tokenizers

from heldout.data.tokenizers.base import FixedBytesTokenizer, Ids

# Byte-level BPE writes printable bytes as themselves and the rest as U+0100 onward.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_SYMBOL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte
    for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}
_SEGMENT_CHARACTERS = 2048
_WORD_END = re.compile(r"\S(?=[ \n])")
# The text up to the next _WORD_END. No token spans that, so each such word can be encoded alone.
_WORD = re.compile(r"\s*\S+(?:[^\S \n]\s*\S*)*|\s+")
_MAX_CACHED_BYTES = 1 << 26
_BYTES_PER_CACHED_WORD = 150  # beside its ids


class BpeTokenizer(FixedBytesTokenizer):
    """Applies merges learned from the training text to its bytes, so no token is unknown."""

    kind = "bpe"

    def _bytes_of(self, piece: str) -> bytes:
        return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in piece)

    def encode(self, text: str) -> Ids:
        return np.concatenate(list(self.encode_stream([text])))

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        longest = 2 * _SEGMENT_CHARACTERS
        short = iter(self.backend.encode_batch_fast([e for e in texts if len(e) <= longest]))
        return [
            np.array(next(short).ids, np.int32) if len(text) <= longest else self.encode(text)
            for text in texts
        ]

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        # Most words of a long text have occurred before, and a look-up is faster than the library.
        cache: dict[str, bytes] = {}
        cached_bytes = 0
        for batch in segment_batches(chunks, self.backend.pre_tokenizer):
            if cached_bytes > _MAX_CACHED_BYTES:
                cache, cached_bytes = {}, 0
            words = list(chain.from_iterable(map(_WORD.findall, batch)))
            new = list(set(words).difference(cache))
            for word, encoding in zip(new, self.backend.encode_batch_fast(new), strict=True):
                cache[word] = ids = array("i", encoding.ids).tobytes()
                cached_bytes += _BYTES_PER_CACHED_WORD + len(ids)
            yield np.frombuffer(bytearray().join(map(cache.__getitem__, words)), np.int32)


def segment_batches(
    chunks: Iterable[str], pre_tokenizer: tokenizers.pre_tokenizers.PreTokenizer
) -> Iterator[list[str]]:
    """Yield batches of short segments of the text, cut where no BPE token can span the cut.

    Encoding one long string is slow, and takes about 100 times its size in memory.
    """
    pending = ""
    for chunk in chunks:
        text, start, batch = pending + chunk, 0, []
        while len(text) - start > 2 * _SEGMENT_CHARACTERS:
            middle = start + _SEGMENT_CHARACTERS
            if match := _WORD_END.search(text, middle, middle + _SEGMENT_CHARACTERS):
                end = match.end()
            else:  # no spaces, as in Chinese: only the last two pre-tokens can be cut short
                _, (offset, _) = pre_tokenizer.pre_tokenize_str(text[start:middle])[-2]
                end = start + offset
            batch.append(text[start:end])
            start = end
            if len(batch) == 512:
                yield batch
                batch = []
        pending = text[start:]
        if batch:
            yield batch
    yield [pending]
