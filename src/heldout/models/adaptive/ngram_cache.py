"""Experts that predict from counts of the text that has been read so far. NumPy only."""

import numpy as np
from numpy.typing import NDArray

from heldout.models.gate import ExpertOutputs, Floats
from heldout.scoring.model import Ids

CONTEXTS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)  # in tokens
WINDOWS = (64, 512, 4096)  # of the latest tokens, counted with no context
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def recall(tokens: Ids) -> ExpertOutputs:
    """Each expert's probability is the token's share of a tally of earlier tokens."""
    shares, cues = [], []
    # A hash of the tokens before each position. A collision joins two tallies, and leaks nothing.
    contexts, ids = np.zeros(len(tokens), np.uint64), tokens.astype(np.uint64) + np.uint64(1)
    for length in range(1, max(CONTEXTS) + 1):
        contexts[1:] = _extended(contexts, ids)[:-1]
        if length in CONTEXTS:
            share, signs = _after_context(contexts, ids)
            shares.append(share)
            cues += signs
    shares += [_among_latest(tokens, window) for window in WINDOWS]
    return ExpertOutputs.of_shares(*(np.stack(e, axis=1, dtype=np.float32) for e in (shares, cues)))


def _extended(hashes: NDArray[np.uint64], ids: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return (hashes ^ (hashes >> np.uint64(29)) ^ ids) * _MULTIPLIER


def _after_context(
    contexts: NDArray[np.uint64], ids: NDArray[np.uint64]
) -> tuple[Floats, list[Floats]]:
    """The n-th occurrence of a context counts n times, which favours the latest."""
    same_context, same_pair = _Groups(contexts), _Groups(_extended(contexts, ids))
    ones, positions = np.ones(len(ids), np.int64), np.arange(len(ids))
    count = same_context.earlier_sum(ones)
    hits = same_pair.earlier_sum(count + 1)
    with np.errstate(invalid="ignore"):
        share = hits / (count * (count + 1) / 2)
    seen, last = count > 0, same_context.previous()
    kinds = same_context.earlier_sum((hits == 0).astype(np.int64))
    signs = [
        seen,
        np.log1p(count) / 3,
        np.log1p(kinds) / 2,
        np.where(seen, 1 - np.log(positions - last + ~seen) / 10, 0),  # how recently
        np.where(seen, np.nan_to_num(share[last]), 0),  # how well it did then
    ]
    return share, [each.astype(np.float32) for each in signs]


def _among_latest(tokens: Ids, window: int) -> Floats:
    positions = np.arange(len(tokens))
    keys = tokens.astype(np.int64) * (len(tokens) + window) + positions
    order = np.argsort(keys)
    hits = np.empty(len(tokens))
    hits[order] = positions - np.searchsorted(keys[order], keys[order] - window)
    with np.errstate(invalid="ignore"):
        return hits / np.minimum(positions, window)


class _Groups:
    """The positions that have equal keys, each group in the order of the text."""

    def __init__(self, keys: NDArray[np.uint64]) -> None:
        self._order = np.argsort(keys, kind="stable")
        ordered = keys[self._order]
        begins = np.concatenate([[True], ordered[1:] != ordered[:-1]])
        self._firsts = np.flatnonzero(begins)[np.cumsum(begins) - 1]

    def earlier_sum(self, values: Ids) -> Ids:
        ordered = values[self._order]
        before = np.cumsum(ordered) - ordered
        return self._in_text_order(before - before[self._firsts])

    def previous(self) -> Ids:
        """The position of the one before in its group, or its own if it is the first."""
        return self._in_text_order(
            self._order[np.maximum(np.arange(len(self._order)) - 1, self._firsts)]
        )

    def _in_text_order(self, ordered: Ids) -> Ids:
        result = np.empty_like(ordered)
        result[self._order] = ordered
        return result
