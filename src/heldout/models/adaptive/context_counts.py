"""The statistics of context mixing: what followed each of many contexts in the text so far.

A token is spelled as a few binary decisions in a `TokenTree`. A context is a hash of what precedes
a token, in characters, words or lines, and depends on no later token. For each decision and each
context, `decision_statistics` says how often and how lately it went either way.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heldout.models.gate import Floats
from heldout.scoring.model import Ids, LogProbs, Mask

_SMALLEST_MASS = 1e-9  # this keeps a logit finite
Hashes = NDArray[np.uint32]
_Values = NDArray[Any]

_ORDERS = (1, 2, 3, 4, 5, 6, 8, 16)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_INVERSE = np.uint64(pow(int(_MULTIPLIER), -1, 1 << 64))
# A 64-bit entry holds a context's hash in 32 bits, a leaf or a node of the token tree in 9, and a
# payload in 23. Sorting such entries is many times faster than an argsort of their keys.
_TREE_BITS, _PAYLOAD_BITS = 9, 23
MAX_VOCAB_SIZE = 1 << _TREE_BITS
MAX_COUNTED_TOKENS = 1 << 20
# A saved payload is an age in 5 bits and a count in 18. The age is rounded to a power of the square
# root of 2, since exact positions would spell out the text.
_COUNT_BITS, _LEAST_AGE = 18, 256


class Decisions(NamedTuple):
    """The decisions that spell a text's tokens, in the order of the text."""

    positions: Ids  # of the token that each belongs to
    nodes: Ids
    goes_right: Mask


class TokenTree:
    """The tokens are its leaves. Each node divides a range of leaves into a left and a right."""

    def __init__(self, leaf_of_token: Ids, ranges: Ids) -> None:
        """`ranges` is [nodes, 3]: a node's first leaf, its first leaf on the right, and its end."""
        self.leaf_of_token, self.ranges = leaf_of_token, ranges
        leaves = leaf_of_token[:, None]
        # Both of these are [tokens, nodes].
        self._is_on_path = (ranges[:, 0] <= leaves) & (leaves < ranges[:, 2])
        self._is_right = ranges[:, 1] <= leaves

    @staticmethod
    def build(texts: Sequence[str], counts: Ids) -> "TokenTree":
        """Return a tree that keeps similar tokens together, and gives frequent ones short paths.

        A space is next to a newline, and a letter next to its capital, so such tokens share the
        counts of all their decisions but the last.
        """
        keys = sorted((t.isalpha(), _group(t), t.lower(), token) for token, t in enumerate(texts))
        tokens = np.array([key[-1] for key in keys])
        before = np.append(0, np.cumsum(counts[tokens] + 0.1))

        def cost(first: int, middle: int, end: int) -> tuple[int, float]:
            pairs = zip(keys[middle - 1], keys[middle], strict=True)
            similarity = [left == right for left, right in pairs].index(False)
            return similarity, abs(2 * before[middle] - before[first] - before[end])

        ranges, undivided = [], [(0, len(texts))]
        while undivided:
            first, end = undivided.pop()
            if end - first > 1:
                _, middle = min((cost(first, at, end), at) for at in range(first + 1, end))
                ranges.append((first, middle, end))
                undivided += [(middle, end), (first, middle)]
        return TokenTree(tokens.argsort(), np.array(ranges, np.int64))

    def decisions(self, tokens: Ids) -> Decisions:
        positions, nodes = np.nonzero(self._is_on_path[tokens])
        return Decisions(positions, nodes, self._is_right[tokens[positions], nodes])

    def every_node(self) -> Decisions:
        """Return a decision at each node, for a single token that is not known yet."""
        nodes = np.arange(len(self.ranges))
        return Decisions(np.zeros_like(nodes), nodes, np.zeros(len(nodes), bool))

    def logits(self, log_probs: LogProbs, decisions: Decisions) -> Floats:
        """Return each decision's log-odds of going right, from distributions [positions, vocab]."""
        probs = np.zeros((len(log_probs), 1 + len(self.leaf_of_token)))
        probs[:, 1 + self.leaf_of_token] = np.exp(log_probs)
        edges = probs.cumsum(1)[decisions.positions[:, None], self.ranges[decisions.nodes]]
        left, right = np.log(np.diff(edges) + _SMALLEST_MASS).T
        return np.asarray(right - left, np.float32)

    def distribution(self, logits: Floats) -> LogProbs:
        """Return every token's log-probability, from the log-odds at `every_node`."""
        paths = self.decisions(np.arange(len(self.leaf_of_token)))
        return token_log_probs(logits[paths.nodes], paths)


def token_log_probs(logits: Floats, decisions: Decisions) -> LogProbs:
    """Return each token's log-probability, which is the sum over its decisions."""
    losses = np.logaddexp(0, np.where(decisions.goes_right, -logits, logits))
    return -np.bincount(decisions.positions, losses).astype(np.float32)


def _group(text: str) -> str:
    if text.isalpha():
        return "vowel" if text.lower() in "aeiouy" else "consonant"
    return "white space" if text.isspace() else "digit" if text.isdigit() else "punctuation"


def context_hashes(inputs: Ids, texts: Sequence[str]) -> Hashes:
    """Return [contexts, inputs]: the contexts of the token that follows each input.

    `texts` holds the text of each token in the vocabulary. Saved counts are looked up by these
    hashes, so a change to any of them needs a new version of the file.
    """
    text = _Text(inputs, texts)
    contexts = (each for kind in (_characters, _words, _lines) for each in kind(text))
    return np.stack([(hash_of(*parts) >> np.uint64(32)).astype(np.uint32) for parts in contexts])


class _Text:
    """The input tokens, with the properties that several contexts share."""

    def __init__(self, inputs: Ids, texts: Sequence[str]) -> None:
        self.inputs, self._texts, self.positions = inputs, texts, np.arange(len(inputs))
        self.is_letter, self.is_space = self.map(str.isalpha), self.map(str.isspace)
        self.folded = self.map(lambda t: ord(" " if t.isspace() else t.lower()[:1] or " "))
        self.shape = self.map(lambda t: ord(_shape_of(t)))
        # The word so far in lower case, or outside a word the latest character.
        letters = self.positions - _last_position(~self.is_letter)
        self.word = Suffixes(self.folded).hashes(np.maximum(letters, 1))

    def map(self, function: Callable[[str], int]) -> _Values:
        values: _Values = np.array([function(each) for each in self._texts])[self.inputs]
        return values


def _characters(text: _Text) -> Iterator[tuple[_Values, ...]]:
    suffixes = Suffixes(text.inputs)
    for order in _ORDERS:
        yield (suffixes.hashes(order),)
    # These ignore case, and read a run of white space as one space.
    is_kept = ~(text.is_space & previous(text.is_space))
    folded = Suffixes(text.folded[is_kept])
    for order in (3, 7):
        yield (folded.hashes(order)[np.cumsum(is_kept) - 1],)
    # These read a run of one class of characters as one, so "Hello, 42" is "Aa, 0".
    is_kept = text.shape != previous(text.shape)
    shapes = Suffixes(text.shape[is_kept])
    short, long = (shapes.hashes(order)[np.cumsum(is_kept) - 1] for order in (4, 8))
    yield from [(short,), (long,), (short, text.word)]
    yield (*_latest_followers(suffixes.hashes(2), text.inputs), text.inputs)


def _words(text: _Text) -> Iterator[tuple[_Values, ...]]:
    word, has_ended = text.word, ~text.is_letter & previous(text.is_letter)
    first, second, third = (_latest(previous(word), has_ended, back) for back in (1, 2, 3))
    yield from [(word,), (word, first), (word, first, second), (word, second), (word, third)]
    yield word, _latest(text.inputs, ~text.is_letter & ~text.is_space)  # the last punctuation
    yield (*_latest_followers(word, text.inputs), text.inputs)


def _lines(text: _Text) -> Iterator[tuple[_Values, ...]]:
    inputs, is_newline = text.inputs, text.map(lambda t: t == "\n")
    newline = _last_position(is_newline)
    newline_before = newline[np.maximum(newline - 1, 0)]
    column, length_above = text.positions - newline, newline - newline_before
    yield column, text.is_letter, text.is_space
    yield inputs[np.minimum(newline_before + column + 1, newline)], inputs  # the character above
    yield np.clip(column - length_above, -12, 12), column // 8, text.is_letter  # where lines wrap

    # The next indentation follows from the last one, and from how that line began and ended.
    last_visible = _last_position(~text.is_space)
    begins_line = ~text.is_space & (previous(last_visible) <= newline)
    indents = hash_of(column, _latest(column, begins_line), inputs[last_visible])
    yield np.where(last_visible <= newline, indents, hash_of(inputs)), _latest(inputs, begins_line)

    is_quote = text.map(lambda t: t in ('"', "'", "`"))
    last_quote = _latest(hash_of(inputs, previous(text.is_space)), is_quote)
    yield _open_bracket(text), last_quote, text.shape


def _open_bracket(text: _Text) -> _Values:
    """Return the innermost bracket that is still open, or 0 if there is none."""
    opens = text.map(lambda t: t in ("(", "[", "{"))
    depth = np.cumsum(opens.astype(np.int64) - text.map(lambda t: t in (")", "]", "}")))
    order = np.argsort(depth, kind="stable")
    opener = np.empty_like(order)
    opener[order] = order[_last_position(opens[order])]
    return np.where(opens[opener] & (depth[opener] == depth), text.inputs[opener], 0)


def _latest_followers(context: _Values, inputs: Ids) -> Iterator[_Values]:
    """Yield the token that followed the same context last time, and then the time before."""
    order = np.argsort(context, kind="stable")
    ordered, followers = context[order], np.roll(inputs, -1)[order]
    for back in (1, 2):
        result = np.empty_like(inputs)
        result[order] = np.where(previous(ordered, back) == ordered, previous(followers, back), 0)
        yield result


class Suffixes:
    """Hashes the last few values up to each position, by a polynomial rolling hash."""

    def __init__(self, values: _Values) -> None:
        powers = np.cumprod(np.full(len(values), _MULTIPLIER))
        self._inverse_powers = np.cumprod(np.full(len(values), _INVERSE))
        self._sums = np.append(np.uint64(0), np.cumsum(hash_of(values) * powers))

    def hashes(self, lengths: int | Ids) -> _Values:
        starts = np.maximum(np.arange(1, len(self._sums)) - lengths, 0)
        result: _Values = (self._sums[1:] - self._sums[starts]) * self._inverse_powers[starts]
        return result


def hash_of(*parts: _Values) -> _Values:
    result = np.ones(len(parts[0]), np.uint64)
    for part in parts:
        result += part.astype(np.uint64)
        result *= _MULTIPLIER
        result ^= result >> np.uint64(29)
    return result


def _shape_of(text: str) -> str:
    if text.isalpha():
        return "A" if text.isupper() else "a"
    return "0" if text.isdigit() else text[:1] or " "


def previous(values: _Values, back: int = 1) -> _Values:
    return np.append(np.zeros(back, values.dtype), values)[: len(values)]


def _last_position(mask: Mask) -> Ids:
    """Return the latest position so far at which `mask` is set, or 0 before the first."""
    return np.maximum.accumulate(np.arange(len(mask)) * mask)


def _latest(values: _Values, mask: Mask, back: int = 1) -> _Values:
    """Return the value at the latest position so far where `mask` is set, or at an earlier one."""
    return np.append(np.zeros(back, values.dtype), values[mask])[np.cumsum(mask)]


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
