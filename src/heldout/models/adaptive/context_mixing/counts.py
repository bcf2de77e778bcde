"""Counts of the tokens that followed each hashed context, and how long ago each last did."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from heldout.models.adaptive.context_mixing.contexts import Hashes
from heldout.models.adaptive.context_mixing.token_tree import Decisions, TokenTree
from heldout.models.gate import Floats
from heldout.scoring.model import Ids

# A 64-bit entry holds a context's hash in 32 bits, a leaf or a node of the token tree in 9, and a
# payload in 23. Sorting such entries is many times faster than an argsort of their keys.
_TREE_BITS, _PAYLOAD_BITS = 9, 23
MAX_VOCAB_SIZE = 1 << _TREE_BITS
# A saved payload is an age in 5 bits and a count in 18. The age is rounded to a power of the square
# root of 2, since exact positions would spell out the text.
_COUNT_BITS, _LEAST_AGE = 18, 256


class CountTable:
    """The distinct pairs of a context and the token after it, for one kind of context."""

    def __init__(self, keys: Ids, counts: Ids, ages: Ids) -> None:
        """`keys` are sorted. An age is the distance from a pair's last occurrence to the end."""
        self._keys = keys
        self._counts_before = np.append(0, np.cumsum(counts)).astype(np.int32)
        self._ages = np.append(ages, 0).astype(np.int32)

    @staticmethod
    def count(contexts: Hashes, leaves: Ids) -> "CountTable":
        keys, positions = _sorted_keys(contexts, leaves)
        lasts = np.flatnonzero(np.diff(keys, append=keys[-1:] + 1))
        return CountTable(keys[lasts], np.diff(lasts, prepend=-1), len(keys) - positions[lasts])

    @staticmethod
    def from_entries(entries: Ids) -> "CountTable":
        payloads = _low_bits(entries, _PAYLOAD_BITS)
        ages = (_LEAST_AGE * 2 ** (np.arange(32) / 2)).astype(np.int32)[payloads >> _COUNT_BITS]
        return CountTable(entries >> _PAYLOAD_BITS, _low_bits(payloads, _COUNT_BITS), ages)

    def to_entries(self) -> Ids:
        ages = np.rint(2 * np.log2(np.maximum(self._ages[:-1] / _LEAST_AGE, 1))).astype(np.int64)
        counts = np.minimum(np.diff(self._counts_before), (1 << _COUNT_BITS) - 1)
        return np.asarray(self._keys << _PAYLOAD_BITS | ages << _COUNT_BITS | counts)

    def look_up(self, edges: Ids) -> tuple[Ids, Ids]:
        """Return the counts and least ages [n, 2] of the keys between neighbouring `edges` [n, 3].

        An age means nothing where its count is 0.
        """
        places = np.searchsorted(self._keys, edges)
        ages = np.minimum.reduceat(self._ages, places.ravel()).reshape(-1, 3)[:, :2]
        return np.diff(self._counts_before[places]), ages


def count_contexts(contexts: Hashes, tokens: Ids, tree: TokenTree) -> list[CountTable]:
    """Return a table for each row of `contexts` [contexts, tokens]."""
    leaves = tree.leaf_of_token[tokens]
    return [CountTable.count(each, leaves) for each in contexts]


def decision_statistics(
    contexts: Hashes,
    decisions: Decisions,
    tree: TokenTree,
    earlier: Sequence[tuple[CountTable, int]],
) -> Floats:
    """Return [4, decisions]: what was decided before, at the same node in the same context.

    The rows are how often it went left and right, and then how many tokens ago it last went left
    and right, which is infinite if it never did. `contexts` is one kind of context for a block of
    text. `earlier` has the tables of the texts before it, each with its distance from the block.
    """
    keys, order = _sorted_keys(contexts[decisions.positions], decisions.nodes)
    # Equal keys now form a group, which is in the order of the text.
    is_first = np.diff(keys, prepend=keys[0] - 1) != 0
    firsts = np.flatnonzero(is_first)
    sizes, nodes = np.diff(firsts, append=len(keys)), _low_bits(keys[firsts], _TREE_BITS)
    edges = (keys[firsts] - nodes)[:, None] + tree.ranges[nodes]
    group_counts = np.zeros((len(firsts), 2), np.int32)
    group_ages = np.full((len(firsts), 2), np.inf, np.float32)
    for table, distance in earlier:  # a later text's ages replace those of an earlier one
        counts, ages = table.look_up(edges)
        group_counts += counts
        group_ages = np.where(counts > 0, (ages + distance).astype(np.float32), group_ages)

    positions, goes_right = decisions.positions[order], decisions.goes_right[order]
    result = np.empty((4, len(keys)), np.float32)
    for side, is_taken in enumerate([~goes_right, goes_right]):
        taken_before = np.cumsum(is_taken, dtype=np.int32) - is_taken
        in_block = taken_before - np.repeat(taken_before[firsts], sizes)
        last_in_block = np.append(0, positions[is_taken]).astype(np.float32)[taken_before]
        last = np.where(in_block > 0, last_in_block, -np.repeat(group_ages[:, side], sizes))
        result[side][order] = in_block + np.repeat(group_counts[:, side], sizes)
        result[2 + side][order] = positions - last
    return result


def _sorted_keys(contexts: Hashes, places_in_tree: Ids) -> tuple[Ids, Ids]:
    """Return the keys in a stable order, and the index that each of them had."""
    keys = contexts.view(np.int32).astype(np.int64) << _TREE_BITS | places_in_tree
    entries = np.sort(keys << _PAYLOAD_BITS | np.arange(len(keys)))
    return entries >> _PAYLOAD_BITS, _low_bits(entries, _PAYLOAD_BITS)


def _low_bits(values: Ids, bits: int) -> NDArray[np.int64]:
    return np.asarray(values & ((1 << bits) - 1), np.int64)
