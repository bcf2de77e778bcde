"""Counts n-grams into sorted arrays and smooths them.

An n-gram's index is the place of its key among the sorted keys of its order, and its key is
`index of its first n - 1 tokens * vocab_size + last token`. So any order fits in 64 bits.
Every smoothing comes out in one form: P(token | context) = weight + backoff * P(lower), where the
weight belongs to the n-gram and the backoff to its context.

Each position of the text starts one n-gram of the highest order, padded where a sentence or the
text ends. Every shorter n-gram is a prefix of one of these, so they are all that has to be counted.
They are counted in pieces of the text, each packed into a few integers that sort as its tokens do,
and the pieces' counts are merged. So memory follows the number of distinct n-grams.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from heldout.scoring.model import Ids
from heldout.support import machine
from heldout.support.errors import log, require, require_positive

MAX_ORDER = 32
_PACKED_BITS = 63  # of a signed integer, such as a packed n-gram's first column
_FIXED_DISCOUNTS = np.array([0, 0.5, 1, 1.5])
# These are measured peaks, for the temporary arrays of one piece of the text.
_PIECE_BYTES_PER_TOKEN, _PIECE_BYTES_PER_COLUMN = 70, 16
# A table has 16 bytes for each n-gram. One order at a time also has counts and suffixes.
_TABLE_BYTES_PER_NGRAM, _SMOOTHING_BYTES_PER_NGRAM = 16, 16
PIECE_TOKENS = 1 << 20
BLOCK_NGRAMS = 1 << 17  # few enough for a block's temporary arrays to stay in the CPU's cache
_PIECES_PER_MERGE = 8  # at least; a merge waits until it would double the counts so far
_OTHER_COLUMN_BITS = 40  # which leaves room for a rank by the earlier columns


@dataclass(frozen=True)
class NgramSettings:
    """The keys of `model=ngram`."""

    order: int = 5
    smoothing: Literal["kneser-ney", "add-k", "mle"] = "kneser-ney"
    k: float = 1.0
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        require(
            1 <= self.order <= MAX_ORDER,
            f"model.order must be from 1 to {MAX_ORDER}, not {self.order}.",
        )
        require_positive("model.", k=self.k, max_tokens=self.max_tokens)


@dataclass(frozen=True)
class Table:
    """The smoothed n-grams of one order."""

    keys: Ids  # [n-grams], sorted
    weights: NDArray[np.float32]  # [n-grams]
    backoffs: NDArray[np.float32]  # [n-grams of the order below]


@dataclass(frozen=True)
class Counts:
    """The raw counts of one order."""

    keys: Ids  # [n-grams], sorted
    counts: Ids  # [n-grams]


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
        cuts = range(_PACKED_BITS // self.bits, self.order, _OTHER_COLUMN_BITS // self.bits)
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


def build_tables(
    tokens: Ids, vocab_size: int, start_id: int, sentences: bool, settings: NgramSettings
) -> list[Table]:
    """Count and smooth every order, and return their tables from unigrams up.

    With `sentences`, a line end is both </s> and the next <s>, and no n-gram reaches past it.
    """
    orders = count_ngrams(tokens, vocab_size, start_id, sentences, settings.order)
    tables: list[Table] = []
    fixed_orders = []
    suffixes = None  # for each n-gram of this order, the index of its last n - 1 tokens
    starts = range(start_id, start_id + 1)  # the n-grams that begin with the start token
    while orders:
        current = orders.pop(0)  # so that its raw counts are freed once it is smoothed
        keys, counts, discounts = current.keys, current.counts, np.zeros(4)
        if tables:
            starts = _extensions(starts, keys, vocab_size)
        if settings.smoothing == "kneser-ney" and orders:
            # A lower order counts the distinct tokens that precede each n-gram.
            suffixes = _suffix_indices(orders[0].keys, keys, suffixes, vocab_size)
            counts = _histogram(suffixes, len(keys), counts.dtype)
            # Nothing precedes the start of a sentence or of the text, so each occurrence counts.
            if tables and sentences:
                counts[starts.start : starts.stop] = current.counts[starts.start : starts.stop]
            elif tables and len(tokens) >= len(tables):
                counts[_index_of_opening(tokens, start_id, [*tables, current], vocab_size)] += 1
        if settings.smoothing == "kneser-ney":
            if (estimated := _discounts(counts)) is None:
                fixed_orders.append(len(tables) + 1)
            discounts = _FIXED_DISCOUNTS if estimated is None else estimated
        contexts = len(tables[-1].keys) if tables else 1
        tables.append(_smooth(Counts(keys, counts), contexts, vocab_size, discounts, settings))
    if fixed_orders:
        log.info(
            "Kneser-Ney uses fixed discounts (0.5, 1, 1.5) for order %s: the text has too few "
            "rare n-grams to estimate them.",
            ", ".join(map(str, fixed_orders)),
        )
    return tables


def count_ngrams(
    tokens: Ids, vocab_size: int, start_id: int, sentences: bool, order: int
) -> list[Counts]:
    """Return the raw counts of every order, or refuse if the model would not fit into memory."""
    packing = Packing(vocab_size, order)
    bytes_per_token = _PIECE_BYTES_PER_TOKEN + _PIECE_BYTES_PER_COLUMN * len(packing.columns)
    piece_bytes = bytes_per_token * min(len(tokens), PIECE_TOKENS)
    if bytes_per_token * order * len(tokens) > machine.available_memory():
        machine.release_freed_memory()  # not always, since getting the pages back takes time
    available = machine.available_memory()

    # How many n-grams a text has is unknown until they are counted, so each stage checks anew.
    def require_room(stage_bytes: int) -> None:
        needed = piece_bytes + stage_bytes
        require(
            needed <= available,
            f"Counting the {order}-grams of {len(tokens):,} tokens may take "
            f"{needed / 1e9:,.2f} GB of memory or more, and {available / 1e9:,.2f} GB is available."
            "\nUse a lower model.order, or count less of the text with model.max_tokens=N.",
        )

    require_room(0)
    longest = _count_longest(tokens, packing, start_id, sentences, require_room)
    # Unigrams are indexed by token id, seen or not.
    unigrams = Counts(np.arange(vocab_size), _histogram(tokens, vocab_size, longest.counts.dtype))
    return [unigrams, *_count_prefixes(longest, packing, require_room)]


def _count_prefixes(
    longest: PackedCounts, packing: Packing, require_room: Callable[[int], None]
) -> list[Counts]:
    """Return the counts of orders 2 and up, each summed over the longest n-grams that it begins."""
    dtype, orders = longest.counts.dtype, range(packing.order - 1)
    keys: list[list[Ids]] = [[] for _ in orders]
    # An n-gram can span blocks, so this keeps the running total of the counts before each.
    totals_before: list[list[Ids]] = [[] for _ in orders]
    sizes, totals, last_keys = [0 for _ in orders], [0 for _ in orders], [-1 for _ in orders]
    for start in range(0, len(longest), BLOCK_NGRAMS):
        block = longest[start : start + BLOCK_NGRAMS]
        columns, counts = block.columns, block.counts
        indices = packing.unpack(columns, 0)  # of each n-gram's prefix so far
        for i in orders:
            tokens = packing.unpack(columns, i + 1)
            own = indices * packing.vocab_size + tokens
            if not (is_kept := tokens != packing.padding).all():
                own, counts = own[is_kept], counts[is_kept]
                columns = [column[is_kept] for column in columns]
            if not len(own):
                break
            is_new = np.diff(own, prepend=last_keys[i]) != 0
            firsts, running = np.flatnonzero(is_new), np.cumsum(counts, dtype=dtype) + totals[i]
            keys[i].append(own.take(firsts))
            totals_before[i].append((running - counts).take(firsts))
            indices = np.cumsum(is_new) + (sizes[i] - 1)
            sizes[i], totals[i], last_keys[i] = sizes[i] + len(firsts), int(running[-1]), own[-1]
            beside_tables = max(longest.bytes, _SMOOTHING_BYTES_PER_NGRAM * max(sizes))
            require_room(_TABLE_BYTES_PER_NGRAM * sum(sizes) + beside_tables)
    return [
        Counts(
            np.concatenate([np.zeros(0, np.int64), *keys.pop(0)]),
            np.diff(np.concatenate([*totals_before.pop(0), np.array([total], dtype)])),
        )
        for total in totals
    ]


def sort_together(keys: Ids, positions: Ids) -> tuple[Ids, Ids]:
    """Return both arrays sorted by key."""
    bits = int(positions.max(initial=0)).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > _PACKED_BITS:
        order = np.argsort(keys)
        return keys[order], positions[order]
    # Packed into one integer, they sort several times faster than by argsort.
    packed = np.sort(keys << bits | positions)
    return packed >> bits, packed & ((1 << bits) - 1)


def _histogram(values: Ids, size: int, dtype: np.dtype[np.integer]) -> Ids:
    """Return `np.bincount(values)`, without its copy of all values as 64-bit integers."""
    counts = np.zeros(size, dtype)
    for start in range(0, len(values), PIECE_TOKENS):
        np.add.at(counts, values[start : start + PIECE_TOKENS], dtype.type(1))
    return counts


def _extensions(contexts: range, keys: Ids, vocab_size: int) -> range:
    """Return the indices of the n-grams whose contexts are in a range of the order below."""
    return range(*np.searchsorted(keys, [contexts.start * vocab_size, contexts.stop * vocab_size]))


def _index_of_opening(
    tokens: Ids, start_id: int, orders: list[Table | Counts], vocab_size: int
) -> int:
    """Return the index, in the last of `orders`, of the n-gram that the text begins with."""
    index = start_id
    for each, token in zip(orders[1:], tokens, strict=False):
        index = int(np.searchsorted(each.keys, index * vocab_size + int(token)))
    return index


def _suffix_indices(longer: Ids, keys: Ids, suffixes: Ids | None, vocab_size: int) -> Ids:
    """Return the index in `keys` of each n-gram of `longer` without its first token.

    `suffixes` is this function's result for `keys`, or None if they are unigrams.
    """
    found = np.empty(len(longer), np.min_scalar_type(len(keys)))
    for start in range(0, len(longer), PIECE_TOKENS):
        own, rows = longer[start : start + PIECE_TOKENS], found[start:]
        contexts = own // vocab_size
        wanted: Ids = own - contexts * vocab_size
        if suffixes is None:
            rows[: len(own)] = wanted
            continue
        wanted += suffixes.take(contexts).astype(np.int64) * vocab_size
        wanted, positions = sort_together(wanted, np.arange(len(wanted)))
        rows[positions] = np.searchsorted(keys, wanted)
    return found


def _smooth(
    ngrams: Counts,
    contexts: int,
    vocab_size: int,
    discounts: NDArray[np.float64],
    settings: NgramSettings,
) -> Table:
    """Turn one order's counts into weights and backoffs, a block of whole contexts at a time."""
    keys, unseen = ngrams.keys, float(settings.smoothing != "mle")
    weights, backoffs = np.empty(len(keys), np.float32), np.full(contexts, unseen, np.float32)
    cuts = np.unique(np.searchsorted(keys, keys[::BLOCK_NGRAMS] // vocab_size * vocab_size))
    for start, end in pairwise([*cuts.tolist(), len(keys)]):
        counts, first = ngrams.counts[start:end], keys[start] // vocab_size
        context = keys[start:end] // vocab_size - first
        discounted = counts - discounts.take(np.minimum(counts, 3))
        totals = np.bincount(context, counts).astype(np.float64)
        if settings.smoothing == "add-k":
            totals += settings.k * vocab_size
        backoff_mass = totals - np.bincount(context, discounted)
        own_backoffs = backoffs[first : first + len(totals)]
        np.divide(backoff_mass, totals, out=own_backoffs, where=totals > 0)
        weights[start:end] = discounted / totals.take(context)
    return Table(keys, weights, backoffs)


def _discounts(counts: Ids) -> NDArray[np.float64] | None:
    """Return Chen and Goodman's discounts for counts 0, 1, 2 and 3+, or None if they fail."""
    n = np.array([np.count_nonzero(counts == c) for c in range(5)])  # n[c] were seen c times
    if not n[1:4].all():
        return None
    y = n[1] / (n[1] + 2 * n[2])
    discounts = np.array([0, *(c - (c + 1) * y * n[c + 1] / n[c] for c in (1, 2, 3))])
    return discounts if (discounts[1:] > 0).all() else None


def _count_longest(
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
        if int(ranks[-1]).bit_length() + _OTHER_COLUMN_BITS <= _PACKED_BITS:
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
