"""Looks up all the words of many texts at once, with no Python string made for any of them."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from heldout.data.tokenizers.base import Ids, Packed
from heldout.support.hash_index import HashIndex

# In place of an id. A phrase is a long word in a script without spaces.
UNKNOWN_WORD, UNKNOWN_PHRASE = -1, -2
_EXTRA_BYTES_OF_A_PHRASE = 20  # beyond one for each character, as in ten Chinese ones
# What str.split takes for white space, beyond ASCII.
_WIDE_SPACES = "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000"
_WIDE_SPACES += "".join(map(chr, range(0x2000, 0x200B)))
# A word's key is its first 16 bytes. It is padded with 0xFF, which UTF-8 never uses.
_WIDTH = 16
_PADDING = np.triu(np.full((_WIDTH + 1, _WIDTH), 0xFF, np.uint8)).view(np.uint64)  # by length


class WordIndex:
    """A vectorized hash table from words to ids."""

    def __init__(self, vocabulary: Mapping[str, int], pieces: Sequence[str]) -> None:
        lengths = np.array([len(piece.encode()) for piece in pieces])
        keys = _keys_of("".join(pieces).encode(), np.cumsum(lengths) - lengths, lengths)
        self._vocabulary, self._keys = vocabulary, keys
        self._slots = HashIndex(_hashes_of(keys), slots_per_key=8)

    def look_up(self, texts: Sequence[str]) -> tuple[Packed, NDArray[np.bool_]]:
        """Return each text's ids, and whether its only spaces are single ones between words."""
        as_bytes = [text.encode() for text in texts]
        # The offsets of the spaces that are put around the texts.
        joints = np.cumsum([0, *map(len, as_bytes)]) + np.arange(len(texts) + 1)
        content, non_ascii = b" ".join([b"", *as_bytes, b""]), [e for e in texts if not e.isascii()]
        for space in filter("".join(non_ascii).__contains__, _WIDE_SPACES):
            content = content.replace(space.encode(), b" " * len(space.encode()))
        codes = np.frombuffer(content, np.uint8)
        is_break = (codes - ord("\t") < 5) | (codes - ord("\x1c") < 5)  # ASCII's white space
        is_space = is_break & (codes != ord("\n"))
        # A token is a line end, or a run of bytes between two breaks.
        is_edge, is_token = is_break[1:] | is_break[:-1], ~is_space
        starts = np.flatnonzero(is_token[1:] & is_edge) + 1
        ends = np.flatnonzero(is_token[:-1] & is_edge) + 1
        ids = Packed(self._ids_of(content, starts, ends), np.searchsorted(starts, joints))

        is_space[joints] = False
        is_space[1:-1] &= is_break[:-2] | is_break[2:] | (codes[1:-1] != ord(" "))
        return ids, ~np.logical_or.reduceat(is_space, joints[:-1])

    def _ids_of(self, content: bytes, starts: Ids, ends: Ids) -> Ids:
        keys = _keys_of(content, starts, lengths := ends - starts)
        ids, is_shared = self._slots.candidates(_hashes_of(keys))
        is_wrong = (self._keys.take(ids, axis=0) != keys).view(np.uint16)[:, 0] != 0
        ids[is_wrong] = UNKNOWN_WORD
        # The dictionary looks up long words, and misses in a slot that several words share.
        rest = np.flatnonzero((lengths >= _WIDTH) | (is_wrong & is_shared))
        spans = zip(starts[rest].tolist(), ends[rest].tolist(), strict=True)
        words = [content[start:end].decode() for start, end in spans]
        ids[rest] = [self._vocabulary.get(word, UNKNOWN_WORD) for word in words]
        is_phrase = lengths[rest] - np.fromiter(map(len, words), int) >= _EXTRA_BYTES_OF_A_PHRASE
        ids[rest[is_phrase & (ids[rest] == UNKNOWN_WORD)]] = UNKNOWN_PHRASE
        return ids


def _keys_of(content: bytes, starts: Ids, lengths: Ids) -> Ids:
    """Return the words' keys, as [words, 2] 64-bit numbers."""
    from_each_byte = np.ndarray(len(content), f"V{_WIDTH}", content + bytes(_WIDTH), strides=(1,))
    keys: Ids = from_each_byte[starts].view(np.uint64).reshape(-1, 2)
    keys |= _PADDING.take(lengths, axis=0, mode="clip")
    return keys


def _hashes_of(keys: Ids) -> Ids:
    return keys[:, 0] ^ (keys[:, 1] * np.uint64(31))
