"""Looks up all the words of a long text at once, with no Python string made for any of them."""

from collections.abc import Mapping, Sequence

import numpy as np

from heldout.data.tokenizers.base import Ids
from heldout.support.hash_index import HashIndex

# What str.split takes for white space, beside the space and the line end.
_OTHER_SPACES = "\t\v\f\r\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000"
_OTHER_SPACES += "".join(map(chr, range(0x2000, 0x200B)))
_BYTE_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_LONGEST_PACKED_WORD = 15  # bytes: a word and its length fill two 64-bit numbers


class WordIndex:
    """A vectorized hash table from words to ids. It keys each word by two 64-bit numbers."""

    def __init__(self, vocabulary: Mapping[str, int], pieces: Sequence[str], unknown: int) -> None:
        self._vocabulary, self._unknown = vocabulary, unknown
        lengths = np.array([len(piece.encode()) for piece in pieces])
        starts = np.cumsum(lengths) - lengths
        self._low, self._high = _pack_words("".join(pieces).encode(), starts, lengths)
        self._slots = HashIndex(self._low ^ (self._high * np.uint64(31)), slots_per_key=8)

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        as_bytes = [text.encode() for text in texts]
        text_ends = np.cumsum([len(each) + 1 for each in as_bytes])
        content, non_ascii = b" ".join(as_bytes), "".join(e for e in texts if not e.isascii())
        for space in _OTHER_SPACES:
            if ord(space) in content if space.isascii() else space in non_ascii:
                content = content.replace(space.encode(), b" " * len(space.encode()))
        padded = np.frombuffer(b" " + content + b" ", np.uint8)
        is_line_end = padded == ord("\n")
        is_break = is_line_end | (padded == ord(" "))
        # A token is a line end, or a run of bytes between two breaks.
        is_edge, is_token = is_break[1:] | is_break[:-1], padded[1:-1] != ord(" ")
        starts = np.flatnonzero(is_token & is_edge[:-1])
        ends = np.flatnonzero(is_token & is_edge[1:]) + 1
        low, high = _pack_words(content, starts, ends - starts)
        ids, is_shared = self._slots.candidates(low ^ (high * np.uint64(31)))
        is_wrong = (self._low.take(ids) != low) | (self._high.take(ids) != high)
        is_long = ends - starts > _LONGEST_PACKED_WORD
        ids[is_wrong] = self._unknown
        # The dictionary looks up long words, and misses in a slot that several words share.
        rest = np.flatnonzero(is_long | (is_wrong & is_shared))
        spans = zip(starts[rest].tolist(), ends[rest].tolist(), strict=True)
        ids[rest] = [self._vocabulary.get(content[a:b].decode(), self._unknown) for a, b in spans]
        cuts = np.searchsorted(starts, text_ends).tolist()
        return [ids[start:end] for start, end in zip([0, *cuts], cuts, strict=False)]


def _pack_words(content: bytes, starts: Ids, lengths: Ids) -> tuple[Ids, Ids]:
    """Return two uint64 for each word: its first 8 bytes, and its next 7 with its length."""
    content += bytes(16)
    from_each_byte = np.ndarray(len(content) - 7, "<u8", content, strides=(1,))
    low = from_each_byte[starts] & _BYTE_MASKS.take(lengths, mode="clip")
    high, long = np.minimum(lengths, 255).astype(np.uint64), np.flatnonzero(lengths > 8)
    rest = from_each_byte[starts[long] + 8] & _BYTE_MASKS.take(lengths[long] - 8, mode="clip")
    high[long] |= rest << np.uint64(8)
    return low, high
