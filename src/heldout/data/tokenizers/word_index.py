"""Splits a long text into words and finds their ids, with no Python object for each word."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from heldout.support.slots import Slots

Ids = NDArray[np.integer]

# What str.split takes for white space, beside the space and the line end.
_OTHER_SPACES = "\t\v\f\r\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000"
_OTHER_SPACES += "".join(map(chr, range(0x2000, 0x200B)))
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_LONGEST = 15  # bytes: a word and its length fill two 64-bit numbers


class WordIndex:
    def __init__(self, vocabulary: Mapping[str, int], pieces: Sequence[str], unknown: int) -> None:
        self._vocabulary, self._unknown = vocabulary, unknown
        spelled = [piece.encode() for piece in pieces]
        lengths = np.array([len(each) for each in spelled])
        self._low, self._high = _packed(b"".join(spelled), np.cumsum(lengths) - lengths, lengths)
        self._slots = Slots(self._low ^ (self._high * np.uint64(31)), slots_per_key=8)

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        spelled = [text.encode() for text in texts]
        text_ends = np.cumsum([len(each) + 1 for each in spelled])
        content, rare = b" ".join(spelled), "".join(e for e in texts if not e.isascii())
        for space in (
            e for e in _OTHER_SPACES if (ord(e) in content if e.isascii() else e in rare)
        ):
            content = content.replace(space.encode(), b" " * len(space.encode()))
        padded = np.frombuffer(b" " + content + b" ", np.uint8)
        is_line_end = padded == ord("\n")
        is_break = is_line_end | (padded == ord(" "))
        # A token is a line end, or a run of bytes between two breaks.
        is_edge, is_token = is_break[1:] | is_break[:-1], padded[1:-1] != ord(" ")
        starts, ends = (
            np.flatnonzero(is_token & is_edge[:-1]),
            np.flatnonzero(is_token & is_edge[1:]) + 1,
        )
        low, high = _packed(content, starts, ends - starts)
        ids, is_shared = self._slots.guess(low ^ (high * np.uint64(31)))
        is_wrong, is_long = (
            (self._low.take(ids) != low) | (self._high.take(ids) != high),
            ends - starts > _LONGEST,
        )
        ids[is_wrong] = self._unknown
        rest = np.flatnonzero(is_long | (is_wrong & is_shared))
        spans = zip(starts[rest].tolist(), ends[rest].tolist(), strict=True)
        ids[rest] = [self._vocabulary.get(content[a:b].decode(), self._unknown) for a, b in spans]
        cuts = np.searchsorted(starts, text_ends).tolist()
        return [ids[start:end] for start, end in zip([0, *cuts], cuts, strict=False)]


def _packed(content: bytes, starts: Ids, lengths: Ids) -> tuple[Ids, Ids]:
    """Each word's first 8 bytes, and its next 7 with its length."""
    content += bytes(16)
    from_each_byte = np.ndarray(len(content) - 7, "<u8", content, strides=(1,))
    low = from_each_byte[starts] & _MASKS.take(lengths, mode="clip")
    high, long = np.minimum(lengths, 255).astype(np.uint64), np.flatnonzero(lengths > 8)
    rest = from_each_byte[starts[long] + 8] & _MASKS.take(lengths[long] - 8, mode="clip")
    high[long] |= rest << np.uint64(8)
    return low, high
