"""The character tokenizer."""

import sys
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from heldout.data.tokenizers.base import FixedBytesTokenizer, Ids, byte_piece, code_points


class CharTokenizer(FixedBytesTokenizer):
    """Has a token for each character seen in training, and falls back to bytes for any other."""

    kind = "char"

    @cached_property
    def _id_of_code_point(self) -> Ids:
        table = np.full(sys.maxunicode + 1, -1, np.int32)
        for piece, index in self.vocabulary.items():
            if len(piece) == 1:
                table[ord(piece)] = index
        return table

    def _bytes_of(self, piece: str) -> bytes:
        return piece.encode() if len(piece) == 1 else bytes.fromhex(piece[3:5])

    def encode(self, text: str) -> Ids:
        ids = self._id_of_code_point[code_points(text)]
        unseen = np.flatnonzero(ids < 0)
        if not len(unseen):
            return ids
        as_bytes = [text[position].encode() for position in unseen]
        tokens_per_character = np.ones(len(ids), np.int64)
        tokens_per_character[unseen] = [len(each) for each in as_bytes]
        ids = np.repeat(ids, tokens_per_character)
        ids[ids < 0] = [self.vocabulary[byte_piece(byte)] for byte in b"".join(as_bytes)]
        return ids

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        return map(self.encode, chunks)
