"""Cuts the part of a scored text that counts into the blocks that the bootstrap resamples.

Blocks are cut by bytes, so they are the same for every tokenizer. Each has an equal share of the
text that counts, and ends with a document or a passage where the text has enough of them. With
several sources, each block takes a slice of every one. Their shares are fixed, so that one source
is harder than another must not count as noise.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from heldout.scoring import statistics
from heldout.scoring.model import Ids, Mask

Offsets = NDArray[np.int64]

_MIN_UNITS = 3


def slice_edges(
    source_ends: Sequence[int], unit_ends: Sequence[int], left_out: Mask | None
) -> tuple[Offsets, int]:
    """Return the slices' byte offsets and the number of blocks. Slice i is in block i % count."""
    bounds = np.array([0, *source_ends])
    sizes = np.diff(counted_before(bounds, left_out))
    total = int(sizes.sum())
    # The size of the source that a random byte is in, so that most slices are long enough.
    typical = sum(size**2 for size in sizes.tolist()) // max(1, total)
    count = max(statistics.block_count(typical), statistics.MIN_BLOCKS)
    count = min(count, statistics.block_count(total)) if total >= statistics.MIN_TEXT_BYTES else 1
    # [sources, count], in bytes that count and then in all bytes
    edges = (sizes.cumsum() - sizes)[:, None] + np.arange(count) * sizes[:, None] // count
    if left_out is not None:
        edges = np.append(np.flatnonzero(~left_out), len(left_out))[edges]
        edges = np.clip(edges, bounds[:-1, None], bounds[1:, None])
        edges[:, 0] = bounds[:-1]
    if count > 1:
        edges = np.array([_at_units(*e, unit_ends) for e in zip(edges, source_ends, strict=True)])
    if len(source_ends) == 1:  # blocks that fell within one document have become one
        edges = np.unique(edges)
        count = len(edges)
    return np.append(edges, bounds[-1]), count


def _at_units(edges: Offsets, end: int, unit_ends: Sequence[int]) -> Offsets:
    """Move each of a source's edges to the nearest start of a unit, if enough stay apart."""
    ends = np.asarray(unit_ends, np.int64)
    starts = np.append(edges[0], ends[(ends > edges[0]) & (ends < end)])
    moved = starts[np.searchsorted((starts[1:] + starts[:-1]) / 2, edges)]
    return moved if len(np.unique(moved)) >= _MIN_UNITS else edges


def counted_before(offsets: Offsets, left_out: Mask | None) -> Offsets:
    """Return how many bytes before each offset count."""
    if left_out is None:
        return offsets
    return offsets - np.searchsorted(np.flatnonzero(left_out), offsets)


def tokens_in(marks: Mask | None, byte_lengths: Ids) -> Mask:
    """Return which tokens end in a marked byte. One with no bytes goes with the one before it."""
    if marks is None:
        return np.zeros(len(byte_lengths), bool)
    return np.asarray(marks.take(np.cumsum(byte_lengths, dtype=np.int64) - 1, mode="clip"))
