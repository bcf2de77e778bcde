"""Counts n-grams into sorted arrays and smooths them.

An n-gram's index is the place of its key among the sorted keys of its order, and its key is
`index of its first n - 1 tokens * vocab_size + last token`. So any order fits in 64 bits.
Every smoothing comes out in one form: P(token | context) = weight + backoff * P(lower), where the
weight belongs to the n-gram and the backoff to its context.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from heldout.scoring.model import Ids
from heldout.support import machine
from heldout.support.errors import log, require, require_positive

MAX_ORDER = 32
_PACKED_BITS = 63
_FIXED_DISCOUNTS = np.array([0, 0.5, 1, 1.5])
# These are measured peaks. Counting holds arrays of all tokens for up to three orders at a time,
# and temporary arrays for one order's n-grams.
_COUNTING_BYTES_PER_TOKEN, _COUNTING_BYTES_PER_NGRAM = 30, 64
# A table has 16 bytes for each n-gram, and safetensors makes two copies of it when it is saved.
_TABLE_BYTES_PER_NGRAM = 3 * 16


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
class _Counts:
    """The raw counts of one order."""

    keys: Ids
    counts: Ids
    # For each position of the stream, the index of the n-gram that ends there, or -1.
    indices: Ids
    examples: Ids  # for each n-gram longer than one token, a position where it ends


def build_tables(
    tokens: Ids, vocab_size: int, start_id: int, sentences: bool, settings: NgramSettings
) -> list[Table]:
    """Count and smooth every order, and return their tables from unigrams up.

    With `sentences`, a line end is both </s> and the next <s>, and no n-gram reaches past it.
    """
    line_ends = int(np.count_nonzero(tokens == start_id)) if sentences else 0
    all_distinct = [max(vocab_size, len(tokens))] * settings.order
    if (
        _bytes_to_train(len(tokens), line_ends, all_distinct, settings.order)
        > machine.available_memory()
    ):
        machine.release_freed_memory()  # not always, since getting the pages back takes time
    available = machine.available_memory()

    def require_room(sizes: list[int]) -> None:
        needed = _bytes_to_train(len(tokens), line_ends, sizes, settings.order)
        require(
            needed <= available,
            f"Counting and saving the {settings.order}-grams of {len(tokens):,} tokens may take "
            f"{needed / 1e9:,.2f} GB of memory or more, and {available / 1e9:,.2f} GB is available."
            "\nUse a lower model.order, or count less of the text with model.max_tokens=N.",
        )

    sizes = [vocab_size]  # how many n-grams each order has
    require_room(sizes)
    stream = np.insert(tokens.astype(np.int64), 0, start_id)
    orders = _count(stream, vocab_size, start_id if sentences else None, settings.order)
    tables: list[Table] = []
    fixed_orders, contexts = [], 1
    current: _Counts | None = next(orders)
    while current is not None:
        longer = next(orders, None)
        if longer is not None:
            sizes.append(len(longer.keys))
            require_room(sizes)
        counts, discounted = current.counts, current.counts.astype(np.float64)
        if settings.smoothing == "kneser-ney":
            counts = counts if longer is None else _continuation_counts(current, longer)
            discounts = _discounts(counts)
            if discounts is None:
                discounts = _FIXED_DISCOUNTS
                fixed_orders.append(len(tables) + 1)
            discounted = counts - discounts[np.minimum(counts, 3)]
        context = current.keys // vocab_size
        totals = np.bincount(context, counts, contexts).astype(np.float64)
        if settings.smoothing == "add-k":
            totals += settings.k * vocab_size
        backoff_mass = totals - np.bincount(context, discounted, contexts)
        unseen = np.full(contexts, float(settings.smoothing != "mle"))
        backoffs = np.divide(backoff_mass, totals, out=unseen, where=totals > 0)
        weights = discounted / totals[context]
        tables.append(Table(current.keys, weights.astype(np.float32), backoffs.astype(np.float32)))
        contexts, current = len(current.keys), longer
    if fixed_orders:
        log.info(
            "Kneser-Ney uses fixed discounts (0.5, 1, 1.5) for order %s: the text has too few "
            "rare n-grams to estimate them.",
            ", ".join(map(str, fixed_orders)),
        )
    return tables


def _bytes_to_train(tokens: int, line_ends: int, sizes: list[int], order: int) -> int:
    """Estimate the peak memory of training, from the numbers of n-grams of the first orders.

    How many n-grams a text has is unknown until they are counted. But each one extends to a longer
    one unless it ends a line, so a few low orders suffice to refuse a model that is far too large.
    """
    uncounted = [max(0, sizes[-1] - more * line_ends) for more in range(1, order - len(sizes) + 1)]
    counting = tokens * min(order, 3) * _COUNTING_BYTES_PER_TOKEN
    counting += max(sizes) * _COUNTING_BYTES_PER_NGRAM
    # The two add up, because the copies may not fit into the blocks that counting has freed.
    return counting + sum([*sizes, *uncounted]) * _TABLE_BYTES_PER_NGRAM


def _count(stream: Ids, vocab_size: int, line_end: int | None, order: int) -> Iterator[_Counts]:
    # Unigrams are indexed by token id, seen or not. stream[0] is context only.
    indices = stream
    yield _Counts(
        np.arange(vocab_size), np.bincount(stream[1:], minlength=vocab_size), indices, stream[:0]
    )
    for length in range(2, order + 1):
        extends = indices[:-1] >= 0
        if line_end is not None and length > 2:
            extends &= stream[:-1] != line_end
        keys, ends = sort_together(
            (indices[:-1] * vocab_size + stream[1:])[extends], np.flatnonzero(extends) + 1
        )
        is_new = np.diff(keys, prepend=-1) != 0
        firsts = np.flatnonzero(is_new)
        indices = np.full(len(stream), -1)
        indices[ends] = np.cumsum(is_new) - 1
        yield _Counts(keys[firsts], np.diff(firsts, append=len(keys)), indices, ends[firsts])


def sort_together(keys: Ids, positions: Ids) -> tuple[Ids, Ids]:
    """Return both arrays sorted by key."""
    bits = int(positions.max(initial=0)).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > _PACKED_BITS:
        order = np.argsort(keys)
        return keys[order], positions[order]
    # Packed into one integer, they sort several times faster than by argsort.
    packed = np.sort(keys << bits | positions)
    return packed >> bits, packed & ((1 << bits) - 1)


def _continuation_counts(current: _Counts, longer: _Counts) -> Ids:
    """Count the distinct tokens before each n-gram. At a start, every occurrence counts."""
    suffixes, indices = current.indices[longer.examples], current.indices[1:]
    at_start = indices[(longer.indices[1:] < 0) & (indices >= 0)]
    return np.bincount(np.concatenate([suffixes, at_start]), minlength=len(current.keys))


def _discounts(counts: Ids) -> NDArray[np.float64] | None:
    """Return Chen and Goodman's discounts for counts 0, 1, 2 and 3+, or None if they fail."""
    n = np.bincount(np.minimum(counts, 5), minlength=6)  # n[c] n-grams were seen c times
    if not n[1:4].all():
        return None
    y = n[1] / (n[1] + 2 * n[2])
    discounts = np.array([0, *(c - (c + 1) * y * n[c + 1] / n[c] for c in (1, 2, 3))])
    return discounts if (discounts[1:] > 0).all() else None
