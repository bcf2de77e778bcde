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

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from heldout.data.tokenizers.base import Tokenizer
from heldout.models.gate import Floats
from heldout.scoring.model import Ids, Mask
from heldout.support.errors import log
from heldout.support.hash_index import find
from heldout.support.machine import require_memory
from heldout.support.schema import PositiveFloat, PositiveInt

PIECE_SIZE = 1 << 20  # in tokens or n-grams; this bounds the temporary arrays
BLOCK_SIZE = 1 << 16  # so few n-grams stay in the CPU's cache
_PIECES_PER_MERGE = 8  # at least; a merge waits until it would double the counts so far
# The bits in a packed n-gram's integers. All but the first leave room for a rank by those before.
_PACKED_BITS, _LATER_COLUMN_BITS = 63, 32
_FIXED_DISCOUNTS = np.array([0, 0.5, 1, 1.5])


@dataclass(frozen=True)
class NgramSettings:
    """The keys of `model=ngram`."""

    order: Annotated[int, Field(ge=1, le=32)] = 5
    smoothing: Literal["kneser-ney", "add-k", "mle"] = "kneser-ney"
    k: PositiveFloat = 1.0
    max_tokens: PositiveInt | None = None


class Table(NamedTuple):
    """The smoothed n-grams of one order."""

    keys: Ids  # [n-grams], sorted
    weights: Floats  # [n-grams]
    backoffs: Floats  # [n-grams of the order below]


class Counts(NamedTuple):
    keys: Ids  # [n-grams], or [columns, n-grams] while they are packed; sorted
    counts: Ids  # [n-grams]


def build_tables(
    tokens: Ids, tokenizer: Tokenizer, settings: NgramSettings, sources: Sequence[tuple[int, float]]
) -> list[Table]:
    """Count and smooth every order, and return their tables from unigrams up.

    Among words, a line end is both </s> and the next <s>, and no n-gram reaches past it.

    Weighted `sources` give each one's length and share. An n-gram's count and its discount are then
    both scaled by the mean weight of its occurrences. Repeating a source instead would remove the
    rare n-grams, from which Kneser-Ney estimates the unseen ones.
    """
    vocab_size, start_id, sentences = tokenizer.size, tokenizer.start_id, tokenizer.kind == "word"
    orders = count_ngrams(tokens, vocab_size, start_id, sentences, settings.order)
    sizes = [len(each.keys) for each in orders]
    _require_room(6 * sum(sizes) + 8 * max(sizes))  # weights and backoffs take the counts' place
    scales = _mean_weights(orders, tokens, sources) if sources else [None] * len(orders)
    if settings.smoothing == "kneser-ney":
        _count_continuations(orders, tokens, start_id, sentences)
        discounts = _discounts(orders)
    else:
        discounts = np.zeros((settings.order, 4))
    # Each order's counts are freed once it is smoothed.
    return [
        _smooth(orders.pop(0), scales.pop(0), contexts, vocab_size, own, settings)
        for contexts, own in zip([1, *sizes[:-1]], discounts, strict=True)
    ]


def _require_room(more_bytes: int) -> None:
    """How many n-grams a text has is unknown until they are counted, so each stage checks anew."""
    fix = "Use a lower model.order, or count less of the text with model.max_tokens=N."
    require_memory(more_bytes, "The next stage of counting n-grams", fix)


def count_ngrams(
    tokens: Ids, vocab_size: int, start_id: int, sentences: bool, order: int
) -> list[Counts]:
    """Return the raw counts of every order. Unigrams are indexed by token id, seen or not."""
    columns, counts = _count_longest(tokens, vocab_size, start_id, sentences, order)
    layout, mask = _layout(vocab_size, order), (1 << vocab_size.bit_length()) - 1
    blocks: list[list[Counts]] = [[] for _ in layout[1:]]  # for bigrams and up
    for rows in _blocks(columns[layout[0][0]], 1 << layout[0][1]):  # whole first tokens
        _require_room((50 + 12 * order) * len(counts[rows]))
        unpacked = (columns[column, rows] >> shift & mask for column, shift in layout)
        prefixes = next(unpacked)  # the index of each longest n-gram's prefix so far
        for last, earlier in zip(unpacked, blocks, strict=True):
            is_token = last != vocab_size
            keys = np.where(is_token, prefixes * vocab_size + last, -1)
            is_first = _is_first(keys) & is_token
            prefixes = np.cumsum(is_first) + (sum(len(each.keys) for each in earlier) - 1)
            firsts = np.flatnonzero(is_first)
            earlier.append(Counts(keys[firsts], _sums_from(firsts, counts[rows] * is_token)))
    unigrams = Counts(np.arange(vocab_size), _histogram(tokens, vocab_size, counts.dtype))
    del columns, counts
    return [unigrams, *(_concatenate(blocks.pop(0)) for _ in layout[1:])]


def _layout(vocab_size: int, order: int) -> list[tuple[int, int]]:
    """Return, for each token of a packed n-gram, its integer (or column) and its shift in that."""
    bits, column, shift, places = vocab_size.bit_length(), 0, _PACKED_BITS, []
    for _ in range(order):
        if shift < bits:
            column, shift = column + 1, _LATER_COLUMN_BITS
        shift -= bits
        places.append((column, shift))
    return places


def _count_longest(
    tokens: Ids, vocab_size: int, start_id: int, sentences: bool, order: int
) -> Counts:
    """Count the packed n-grams that begin at the start token before the text, and at each token."""
    dtype = np.min_scalar_type(len(tokens) + 1)
    parts: list[Counts] = []
    for start in range(-1, len(tokens), PIECE_SIZE):
        end = min(start + PIECE_SIZE, len(tokens))
        _require_room((80 + 4 * order) * (end - start))
        piece = np.full(end - start + order - 1, vocab_size)  # `vocab_size` stands for padding
        text, first = tokens[max(0, start) : end + order - 1], int(start < 0)
        piece[:first], piece[first : first + len(text)] = start_id, text
        columns = _pack(piece, vocab_size, order, start_id if sentences else None)
        if len(columns) == 1:  # this is several times faster than the general way
            keys, counts = np.unique(columns[0], return_counts=True)
            parts.append(Counts(keys[None], counts.astype(dtype)))
        else:
            parts.append(_sum_duplicates(columns, np.ones(end - start, dtype)))
        merged, *waiting = (len(part.counts) for part in parts)
        is_due = sum(waiting) >= max(merged, _PIECES_PER_MERGE * PIECE_SIZE)
        if waiting and (is_due or end == len(tokens)):
            parts = [_merge(parts)]
    return parts[0]


def _pack(piece: Ids, vocab_size: int, order: int, line_end: int | None) -> Ids:
    """Return the n-gram at each position but the last `order - 1`, as [columns, n-grams]."""
    layout, size = _layout(vocab_size, order), len(piece) - order + 1
    columns, has_ended = np.zeros((layout[-1][0] + 1, size), np.int64), np.zeros(size, bool)
    for position, (column, shift) in enumerate(layout):
        tokens = piece[position : position + size]
        if line_end is not None and position:  # at position 0, a line end starts a sentence
            tokens = np.where(has_ended, vocab_size, tokens)
            has_ended |= tokens == line_end
        columns[column] |= tokens << shift
    return columns


def _merge(parts: list[Counts]) -> Counts:
    """Add up the parts, one range of packed n-grams at a time. This empties `parts`."""
    _require_room(2 * sum(part.keys.nbytes + part.counts.nbytes for part in parts))
    bounds = np.unique(parts[0].keys[0, :: BLOCK_SIZE // 4])
    ranges = zip(*(_split(part, bounds[1:]) for part in parts), strict=True)
    blocks = [_sum_duplicates(*_concatenate(each)) for each in ranges]
    parts.clear()
    return _concatenate(blocks)


def _split(part: Counts, bounds: Ids) -> Iterable[Counts]:
    cuts = np.searchsorted(part.keys[0], bounds)
    yield from map(Counts, np.split(part.keys, cuts, axis=1), np.split(part.counts, cuts))


def _concatenate(parts: Iterable[Counts]) -> Counts:
    return Counts(*(np.concatenate(each, axis=-1) for each in zip(*parts, strict=True)))


def _sum_duplicates(columns: Ids, counts: Ids) -> Counts:
    """Sort packed n-grams, and add up the counts of equal ones."""
    order = np.argsort(columns[0])
    is_first = _is_first(columns[0].take(order))
    for column in columns[1:]:
        # Sort again by the rank so far, with this column to break the ties.
        keys = np.cumsum(is_first) << _LATER_COLUMN_BITS | column.take(order)
        moves = np.argsort(keys)
        order, is_first = order.take(moves), _is_first(keys.take(moves))
    firsts = np.flatnonzero(is_first)
    return Counts(columns.take(order[firsts], axis=1), _sums_from(firsts, counts.take(order)))


def _mean_weights(
    orders: list[Counts], tokens: Ids, sources: Sequence[tuple[int, float]]
) -> list[Floats | None]:
    """Return, for each order, the mean weight of the tokens at which each n-gram begins."""
    _require_room(16 * sum(len(each.keys) for each in orders))
    lengths, shares = np.array(sources).T
    ends, weights = np.cumsum(lengths), shares * len(tokens) / np.maximum(1, lengths)
    sums, vocab_size = [np.zeros(len(each.keys)) for each in orders], len(orders[0].keys)
    for start in range(0, len(tokens), PIECE_SIZE):
        starts = np.arange(start, min(start + PIECE_SIZE, len(tokens)))
        indices: Ids = np.zeros(len(starts), np.int64)  # of the n-gram so far
        for length, (ngrams, total) in enumerate(zip(orders, sums, strict=True)):
            fits = starts + length < len(tokens)
            last = tokens[starts[fits] + length]
            found, indices = find(ngrams.keys, indices[fits] * vocab_size + last)
            starts = starts[fits][found]
            np.add.at(total, indices, weights[np.searchsorted(ends, starts, side="right")])
    # The n-grams that begin at the start token before the text have no weight of their own.
    means = (total / np.maximum(1, each.counts) for total, each in zip(sums, orders, strict=True))
    return [np.maximum(each, weights.min()) for each in means]


def _count_continuations(orders: list[Counts], tokens: Ids, start_id: int, sentences: bool) -> None:
    """Make each lower order count the distinct tokens that precede an n-gram, for Kneser-Ney."""
    vocab_size, suffixes = len(orders[0].keys), None
    first, end = start_id, start_id + 1  # the n-grams that begin a sentence, or the text
    for length, (lower, higher) in enumerate(pairwise(orders), 1):
        suffixes = _suffix_indices(higher.keys, lower.keys, suffixes, vocab_size)
        counts = _histogram(suffixes, len(lower.keys), lower.counts.dtype)
        # Nothing precedes the start of a sentence or of the text, so each occurrence counts.
        if length > 1 and sentences:
            first, end = np.searchsorted(lower.keys, [first * vocab_size, end * vocab_size])
            counts[first:end] = lower.counts[first:end]
        elif 1 < length <= len(tokens) + 1:
            first = int(np.searchsorted(lower.keys, first * vocab_size + int(tokens[length - 2])))
            counts[first] += 1
        lower.counts[:] = counts


def _suffix_indices(longer: Ids, keys: Ids, suffixes: Ids | None, vocab_size: int) -> Ids:
    """Return the index in `keys` of each n-gram of `longer` without its first token.

    `suffixes` is this function's result for `keys`, or None if they are unigrams.
    """
    found = np.empty(len(longer), np.min_scalar_type(len(keys)))
    for start in range(0, len(longer), PIECE_SIZE):
        contexts, wanted = np.divmod(longer[start : start + PIECE_SIZE], vocab_size)
        if suffixes is not None:
            wanted += suffixes.take(contexts).astype(np.int64) * vocab_size
        positions, indices = find(keys, wanted)
        found[start + positions] = indices
    return found


def _discounts(orders: list[Counts]) -> Floats:
    """Return [orders, 4]: Chen and Goodman's discounts for counts of 0, 1, 2 and 3 or more."""
    discounts, fixed_orders = np.zeros((len(orders), 4)), []
    for order, (own, ngrams) in enumerate(zip(discounts, orders, strict=True), 1):
        n = [np.count_nonzero(ngrams.counts == c) for c in range(5)]  # n[c] were seen c times
        if all(n[1:4]):
            y = n[1] / (n[1] + 2 * n[2])
            own[1:] = [c - (c + 1) * y * n[c + 1] / n[c] for c in (1, 2, 3)]
        if (own[1:] <= 0).any():
            own[:] = _FIXED_DISCOUNTS
            fixed_orders.append(str(order))
    if fixed_orders:
        log.info(
            "Kneser-Ney uses fixed discounts (0.5, 1, 1.5) for order %s: the text has too few "
            "rare n-grams to estimate them.",
            ", ".join(fixed_orders),
        )
    return discounts


def _smooth(
    ngrams: Counts,
    scales: Floats | None,
    contexts: int,
    vocab_size: int,
    discounts: Floats,
    settings: NgramSettings,
) -> Table:
    """Turn one order's counts into weights and backoffs, a block of whole contexts at a time."""
    keys, unseen = ngrams.keys, float(settings.smoothing != "mle")
    weights, backoffs = np.empty(len(keys), np.float32), np.full(contexts, unseen, np.float32)
    for rows in _blocks(keys, vocab_size):
        counts, first = ngrams.counts[rows], keys[rows.start] // vocab_size
        context = keys[rows] // vocab_size - first
        discounted = counts - discounts.take(np.minimum(counts, 3))
        scale = 1.0 if scales is None else scales[rows]
        discounted *= scale
        totals = np.bincount(context, counts * scale).astype(np.float64)
        if settings.smoothing == "add-k":
            totals += settings.k * vocab_size
        backoff_mass = totals - np.bincount(context, discounted)
        np.divide(backoff_mass, totals, out=backoffs[first : first + len(totals)], where=totals > 0)
        weights[rows] = discounted / totals.take(context)
    return Table(keys, weights, backoffs)


def _blocks(keys: Ids, unit: int) -> list[slice]:
    """Cut sorted keys into blocks, and keep together those that have the same `key // unit`."""
    cuts = np.unique(np.searchsorted(keys, keys[::BLOCK_SIZE] // unit * unit))
    return [slice(start, end) for start, end in pairwise([*cuts, len(keys)])]


def _histogram(values: Ids, size: int, dtype: np.dtype[np.integer]) -> Ids:
    """Return `np.bincount(values)`, without its copy of all values as 64-bit integers."""
    counts = np.zeros(size, dtype)
    for start in range(0, len(values), PIECE_SIZE):
        np.add.at(counts, values[start : start + PIECE_SIZE], dtype.type(1))
    return counts


def _sums_from(firsts: Ids, counts: Ids) -> Ids:
    """Return the sum of the counts from each of `firsts` up to the next."""
    return np.add.reduceat(counts, firsts, dtype=counts.dtype)


def _is_first(values: Ids) -> Mask:
    """Return whether each value differs from the one before it."""
    return np.append(True, values[1:] != values[:-1])
