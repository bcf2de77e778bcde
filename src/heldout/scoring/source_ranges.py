"""Finds which tokens of a text belong to each of its named sources.

The text is tokenized and scored as one sequence, so a token can straddle two sources. It belongs to
the one that holds its last byte, which is also how the bootstrap puts tokens into blocks.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from heldout.data.documents import sources_of
from heldout.scoring.model import Ids, TokenizerLike


@dataclass(frozen=True)
class SourceRange:
    """The bytes and the tokens of one source. As in a slice, each end is left out."""

    name: str
    byte_start: int
    byte_end: int
    token_start: int
    token_end: int

    @property
    def tokens(self) -> slice:
        return slice(self.token_start, self.token_end)

    def own_byte_ends(self, byte_ends: Ids) -> Ids:
        """Return where its tokens end in its own text, given where all tokens end in the whole."""
        return byte_ends[self.tokens] - self.byte_start


def find_source_ranges(
    source_ends: Mapping[str, int], tokens: Ids, byte_lengths: Ids, tokenizer: TokenizerLike
) -> list[SourceRange]:
    """Return the sources' ranges, given the byte offset at which each ends, in the text's order.

    A source in which no token ends, such as an empty one, has no result and is left out.
    """
    if not source_ends:
        return []
    byte_ends, text_bytes = np.cumsum(byte_lengths, dtype=np.int64), max(source_ends.values())
    ranges: list[SourceRange] = []
    byte_start = token_start = 0
    for name, byte_end in source_ends.items():
        token_end = int(np.searchsorted(byte_ends, byte_end, side="right"))
        if token_end == len(tokens):
            byte_end = text_bytes
        elif tokenizer.start_id not in tokenizer.end_ids:
            # In `text</s><s>text` neither marker has bytes, and <s> belongs to the second source.
            first_empty = int(np.searchsorted(byte_ends, byte_end)) + 1
            if tokenizer.start_id in (empty := tokens[first_empty:token_end].tolist()):
                token_end = first_empty + empty.index(tokenizer.start_id)
        if token_end > token_start:
            ranges.append(SourceRange(name, byte_start, byte_end, token_start, token_end))
            byte_start, token_start = byte_end, token_end
    return ranges


def source_token_ends(text: str, tokens: Ids, tokenizer: TokenizerLike) -> list[int]:
    """Return the token at which each source of a text ends, or [] if it has no named sources."""
    if not (source_ends := sources_of(text)):
        return []
    ranges = find_source_ranges(
        source_ends, tokens, tokenizer.byte_lengths(text, tokens), tokenizer
    )
    return [each.token_end for each in ranges]
