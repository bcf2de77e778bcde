"""The n-gram cache: experts that predict from counts in the text so far. It needs only NumPy."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from heldout.models.adaptive.context_counts import Suffixes, hash_of, previous
from heldout.models.gate import ExpertOutputs, Floats
from heldout.scoring.model import Ids

# There is one expert for each length of context, in tokens,
CONTEXT_LENGTHS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)
# and one unigram expert for each of these numbers of latest tokens.
UNIGRAM_WINDOWS = (64, 512, 4096)


def expert_outputs(tokens: Ids) -> ExpertOutputs:
    """Return each expert's outputs: a token's probability is its relative frequency so far."""
    all_probs, all_features = [], []
    for contexts in _context_hashes(tokens):
        probs, features = _ngram_expert(contexts, tokens, np.arange(len(tokens)))
        all_probs.append(probs)
        all_features += features
    all_probs += [_unigram_expert(tokens, window) for window in UNIGRAM_WINDOWS]
    columns = (np.stack(each, axis=1, dtype=np.float32) for each in (all_probs, all_features))
    return ExpertOutputs.from_cache_probs(*columns)


def next_outputs(tokens: Ids, vocab_size: int) -> ExpertOutputs:
    """Return each expert's outputs for the token that follows `tokens`."""
    text = np.append(tokens, 0)  # the 0 stands for the unknown token, which no feature reads
    counts, all_features = [], []
    for contexts in _context_hashes(text):
        same = np.flatnonzero(contexts == contexts[-1])
        all_features += [each[-1] for each in _ngram_expert(contexts[same], text[same], same)[1]]
        counts.append(np.bincount(text[same[:-1]], np.arange(1, len(same)), vocab_size))
    counts += [np.bincount(tokens[-window:], minlength=vocab_size) for window in UNIGRAM_WINDOWS]
    with np.errstate(invalid="ignore"):
        probs = np.stack([each / each.sum() for each in counts], axis=1, dtype=np.float32)
    outputs = ExpertOutputs.from_cache_probs(probs, np.array([all_features]))
    return replace(outputs, prior_logits=outputs.prior_logits[:1])


def _context_hashes(tokens: Ids) -> Iterator[NDArray[np.uint64]]:
    """Yield a hash of the tokens before each position, for each length of context.

    A collision only merges two counts.
    """
    suffixes = Suffixes(tokens)
    return (previous(suffixes.hashes(length)) for length in CONTEXT_LENGTHS)


def _ngram_expert(
    contexts: NDArray[np.uint64], tokens: Ids, positions: Ids
) -> tuple[Floats, list[Floats]]:
    """Return each token's probability after its hashed context, and five gate features.

    The n-th occurrence of a context counts n times, which favours the latest.
    """
    same_context, same_pair = _Groups(contexts), _Groups(hash_of(contexts, tokens))
    count = same_context.earlier_sum(np.ones(len(tokens), np.int64))
    hits = same_pair.earlier_sum(count + 1)
    with np.errstate(invalid="ignore"):
        probs = hits / (count * (count + 1) / 2)
    seen, last = count > 0, same_context.previous()
    distinct_followers = same_context.earlier_sum((hits == 0).astype(np.int64))
    distance = positions - positions[last] + ~seen
    features = [
        seen,
        np.log1p(count) / 3,
        np.log1p(distinct_followers) / 2,
        np.where(seen, 1 - np.log(distance) / 10, 0),  # how recent the context is
        np.where(seen, np.nan_to_num(probs[last]), 0),  # this expert's success last time
    ]
    return probs, [each.astype(np.float32) for each in features]


def _unigram_expert(tokens: Ids, window: int) -> Floats:
    """Return each token's relative frequency among the `window` tokens before it."""
    positions = np.arange(len(tokens))
    keys = tokens.astype(np.int64) * (len(tokens) + window) + positions
    order = np.argsort(keys)
    hits = np.empty(len(tokens))
    hits[order] = positions - np.searchsorted(keys[order], keys[order] - window)
    with np.errstate(invalid="ignore"):
        return hits / np.minimum(positions, window)


class _Groups:
    """Groups the positions that have equal keys, and keeps each group in the order of the text."""

    def __init__(self, keys: NDArray[np.uint64]) -> None:
        self._order = np.argsort(keys, kind="stable")
        ordered = keys[self._order]
        begins = np.concatenate([[True], ordered[1:] != ordered[:-1]])
        self._firsts = np.flatnonzero(begins)[np.cumsum(begins) - 1]

    def earlier_sum(self, values: Ids) -> Ids:
        """Return the sum of `values` over the earlier positions in each position's group."""
        ordered = values[self._order]
        before = np.cumsum(ordered) - ordered
        return self._in_text_order(before - before[self._firsts])

    def previous(self) -> Ids:
        """Return the previous position in each position's group, or itself if it is the first."""
        places = np.maximum(np.arange(len(self._order)) - 1, self._firsts)
        return self._in_text_order(self._order[places])

    def _in_text_order(self, ordered: Ids) -> Ids:
        result = np.empty_like(ordered)
        result[self._order] = ordered
        return result
