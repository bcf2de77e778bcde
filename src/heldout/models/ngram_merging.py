"""Counts the longest n-grams of a text in pieces, and merges the pieces' counts.

Each position of the text starts one n-gram of the highest order, padded where a sentence or the
text ends. Every shorter n-gram is a prefix of one of these, so they are all that has to be counted.
An n-gram is packed into a few integers that sort as its tokens do. Memory follows the number of
distinct n-grams, since only one piece of the text is unpacked at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from heldout.scoring.model import Ids

PIECE_TOKENS = 1 << 20
BLOCK_NGRAMS = 1 << 17  # few enough for a block's temporary arrays to stay in the CPU's cache
_PIECES_PER_MERGE = 8  # at least; a merge waits until it would double the counts so far
_FIRST_COLUMN_BITS = 63
_OTHER_COLUMN_BITS = 40  # which leaves room for a rank by the earlier columns


@dataclass(frozen=True)
class Packing:
    """Says where each token of an n-gram goes in its integers, which are called columns."""

    vocab_size: int
    order: int

    @property
    def padding(self) -> int:
        return self.vocab_size

    @property
    def bits(self) -> int:
        return self.padding.bit_length()

    @property
    def columns(self) -> list[range]:
        """The positions in the n-gram that each column holds."""
        cuts = range(_FIRST_COLUMN_BITS // self.bits, self.order, _OTHER_COLUMN_BITS // self.bits)
        return [range(start, end) for start, end in pairwise([0, *cuts, self.order])]

    def unpack(self, columns: list[Ids], position: int) -> Ids:
        """Return each n-gram's token at a position."""
        column, held = next(e for e in zip(columns, self.columns, strict=True) if position in e[1])
        return (column >> (held[-1] - position) * self.bits) & ((1 << self.bits) - 1)


@dataclass(frozen=True)
class PackedCounts:
    """Distinct packed n-grams in sorted order, and how often each occurs."""

    columns: list[Ids]  # each [n-grams]
    counts: Ids  # [n-grams]

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: slice) -> "PackedCounts":
        return PackedCounts([column[rows] for column in self.columns], self.counts[rows])

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for each in (*self.columns, self.counts))


def count_longest(
    tokens: Ids,
    packing: Packing,
    start_id: int,
    sentences: bool,
    require_room: Callable[[int], None],
) -> PackedCounts:
    """Count the n-grams that begin at the start token before the text, and at each of its tokens.

    `require_room` is told the bytes that each merge will need.
    """
    dtype = np.min_scalar_type(len(tokens) + 1)
    parts: list[PackedCounts] = []
    for start in range(-1, len(tokens), PIECE_TOKENS):
        end = min(start + PIECE_TOKENS, len(tokens))
        piece = np.full(end - start + packing.order - 1, packing.padding, np.int32)
        text, first = tokens[max(0, start) : end + packing.order - 1], int(start < 0)
        piece[:first], piece[first : first + len(text)] = start_id, text
        columns = _pack(piece, packing, start_id if sentences else None)
        parts.append(_count_piece(columns, dtype))
        del piece, columns
        is_due = sum(map(len, parts[1:])) >= max(len(parts[0]), _PIECES_PER_MERGE * PIECE_TOKENS)
        if len(parts) > 1 and (is_due or end == len(tokens)):
            require_room(2 * sum(part.bytes for part in parts))
            parts = [_concatenate(list(_merged_blocks(parts)))]
    return parts[0]


def _pack(piece: Ids, packing: Packing, line_end: int | None) -> list[Ids]:
    """Return the columns of the n-gram that starts at each position but the last `order - 1`."""
    size = len(piece) - packing.order + 1
    columns: list[Ids] = []
    has_ended = np.zeros(size, bool)
    for positions in packing.columns:
        column = np.zeros(size, np.int64)
        for position in positions:
            tokens = piece[position : position + size]
            if line_end is not None and position:  # at position 0, a line end starts a sentence
                tokens = np.where(has_ended, packing.padding, tokens)
                has_ended |= tokens == line_end
            column <<= packing.bits
            column |= tokens
        columns.append(column)
    return columns


def _count_piece(columns: list[Ids], dtype: np.dtype[np.integer]) -> PackedCounts:
    if len(columns) > 1:
        return _sum_duplicates(PackedCounts(columns, np.ones(len(columns[0]), dtype)))
    columns[0].sort()  # several times faster than argsort
    firsts = np.flatnonzero(_is_first(columns[0]))
    counts = np.diff(firsts, append=len(columns[0])).astype(dtype)
    return PackedCounts([columns[0].take(firsts)], counts)


def _merged_blocks(parts: list[PackedCounts]) -> Iterator[PackedCounts]:
    """Yield the sum of the parts, one range of n-grams at a time, and then empty `parts`."""
    step = max(1, BLOCK_NGRAMS // 256)
    sample = np.sort(np.concatenate([part.columns[0][::step] for part in parts]))
    bounds = np.unique(sample[:: BLOCK_NGRAMS // step])
    cuts = [[*np.searchsorted(part.columns[0], bounds).tolist(), len(part)] for part in parts]
    for block in range(len(bounds)):
        slices = [part[own[block] : own[block + 1]] for part, own in zip(parts, cuts, strict=True)]
        yield _sum_duplicates(_concatenate(slices))
    parts.clear()  # which frees them before the blocks are joined


def _concatenate(parts: list[PackedCounts]) -> PackedCounts:
    columns = [np.concatenate(each) for each in zip(*(e.columns for e in parts), strict=True)]
    return PackedCounts(columns, np.concatenate([part.counts for part in parts]))


def _sum_duplicates(ngrams: PackedCounts) -> PackedCounts:
    """Sort n-grams, and add up the counts of equal ones."""
    first, *others = ngrams.columns
    order = np.argsort(first)
    is_first = _is_first(first.take(order))
    for column in others:
        # Sort again by the rank so far, with this column to break the ties.
        ranks, values = np.cumsum(is_first), column.take(order)
        if int(ranks[-1]).bit_length() + _OTHER_COLUMN_BITS <= _FIRST_COLUMN_BITS:
            moves = np.argsort(ranks << _OTHER_COLUMN_BITS | values)
        else:
            moves = np.lexsort([values, ranks])
        order = order.take(moves)
        is_first |= _is_first(values.take(moves))
    firsts = np.flatnonzero(is_first)
    totals = np.cumsum(ngrams.counts.take(order), dtype=ngrams.counts.dtype)
    counts = totals.take(np.append(firsts[1:], len(order)) - 1)
    counts[1:] -= counts[:-1].copy()
    kept = order.take(firsts)
    return PackedCounts([column.take(kept) for column in ngrams.columns], counts)


def _is_first(values: Ids) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
    """Return whether each value differs from the one before it."""
    is_first = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_first[1:])
    return is_first
