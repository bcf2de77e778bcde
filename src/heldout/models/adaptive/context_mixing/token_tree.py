"""A binary tree over the vocabulary, which turns each token into a few yes-or-no decisions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from heldout.models.gate import Floats
from heldout.scoring.model import Ids, LogProbs, Mask

_SMALLEST_MASS = 1e-9  # this keeps a logit finite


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
