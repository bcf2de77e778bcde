"""Splits the difference between a change and its baseline over groups of tokens."""

import dataclasses
import math
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from heldout.analysis.comparison.pieces import Pieces
from heldout.analysis.report.drawing import Point
from heldout.scoring import statistics
from heldout.scoring.scores import Scores
from heldout.scoring.statistics import Floats, SeedLosses

Indices = NDArray[np.int64]

# The bootstrap's intervals are too narrow for a handful of tokens.
MIN_PIECES = 100
_MIN_TOKENS_PER_POINT = 200
_KINDS = (
    *("capital letter", "first letter of a word", "later letter of a word", "digit"),
    *("punctuation", "other symbol", "space", "line break"),
)
_CAPITAL, _FIRST_LETTER, _LATER_LETTER, _DIGIT, _PUNCTUATION, _SYMBOL, _SPACE, _LINE = range(8)


class TextDifference(Pieces):
    """The losses of a change and its baseline on each piece of one text, for each of their seeds.

    `wholes` are the two sides' losses on the whole text, for what they say of the seeds. With
    `paired`, each seed is set against the same seed of the baseline.
    """

    def __init__(
        self,
        change: Sequence[Scores],
        baseline: Sequence[Scores],
        wholes: tuple[SeedLosses, SeedLosses],
        per_byte: bool = False,
        paired: bool = False,
    ) -> None:
        super().__init__(change, baseline, per_byte)
        self._wholes, self._paired, self._per_byte = wholes, paired, per_byte
        # Positions are those of a side that has a window.
        self._scores = baseline[0] if baseline[0].protocol.window else change[0]

    def breakdowns(self) -> dict[str, list[Point]]:
        return {
            "frequency": self.by_frequency(),
            "position": self.by_position(),
            "character": self.by_kind(),
        }

    def by_frequency(self) -> list[Point]:
        """Group the pieces by how often they occur in this text, in powers of ten."""
        distinct, ids = self._distinct
        if self._scores.protocol.tokenizer == "word":  # the spaces before a word are no part of it
            ids = np.unique([each.lstrip(" \t") for each in distinct], return_inverse=True)[1][ids]
        return self._by_range(np.bincount(ids)[ids], [1, 2, *(10**n for n in range(1, 12))])

    def by_position(self) -> list[Point]:
        """Group the pieces by their position in the window. N-gram models have no window."""
        window, stride = self._scores.protocol.window, self._scores.protocol.stride
        positions = window_positions(self._scores)
        if positions is None or not window or not stride:
            return []
        if stride == window:  # the first few positions differ most
            starts = [1, *(2**n + 1 for n in range((window - 1).bit_length()))]
        else:  # only the text's first window scores the earlier positions
            starts = [1, *range(window - stride + 1, window + 1, math.ceil(stride / 8))]
        counts = self.totals(self._scores, np.ones(len(positions))).astype(np.int64)
        return self._by_range(positions[counts.cumsum() - counts], [*starts, window + 1])

    def by_kind(self) -> list[Point]:
        """Group the pieces by the kind of their first character other than white space."""
        distinct, ids = self._distinct
        kinds = np.array([_kind(each) for each in distinct])[ids]
        ends_in_letter = np.array([_is_letter(each[-1]) for each in distinct])[ids]
        starts_with_letter = np.array([_is_letter(each[0]) for each in distinct])[ids]
        continues_word = np.append(False, ends_in_letter[:-1]) & starts_with_letter
        kinds[continues_word & (kinds == _FIRST_LETTER)] = _LATER_LETTER
        return self._categories(kinds, _KINDS)

    @cached_property
    def _distinct(self) -> tuple[list[str], Indices]:
        """The different texts that pieces have, and each piece's index among them."""
        index: dict[str, int] = {}
        ids = np.fromiter((index.setdefault(each, len(index)) for each in self.texts()), np.int64)
        return list(index), ids

    def _by_range(self, values: Indices, edges: Sequence[int]) -> list[Point]:
        names = [f"{a:,}" if a + 1 == b else f"{a:,} to {b - 1:,}" for a, b in pairwise(edges)]
        return self._categories(np.searchsorted(edges, values, side="right") - 1, names)

    def _categories(self, index: Indices, names: Sequence[str]) -> list[Point]:
        """Return the difference in each category that occurs, with intervals that hold together."""
        edges, blocks = self._scores.block_slices()
        shape = len(names), blocks
        cells = index * blocks + np.searchsorted(edges[1:-1], self.ends) % blocks

        def by_block(values: Floats) -> Floats:  # [categories, blocks]
            return np.bincount(cells, values, math.prod(shape)).reshape(shape).astype(np.float64)

        sizes, counts = by_block(self.sizes), np.bincount(index, self.sizes > 0, len(names))
        sides = [[by_block(seed) for seed in side] for side in self.sides]
        tested, categories = int((counts >= MIN_PIECES).sum()), []
        for each in np.flatnonzero(counts).tolist():
            change, baseline = (
                _like(whole, SeedLosses.of([(seed[each], sizes[each]) for seed in side]))
                for whole, side in zip(self._wholes, sides, strict=True)
            )
            size = int(sizes[each].sum())
            difference = change.mean - baseline.mean
            interval = None
            if counts[each] >= MIN_PIECES:
                allowance = self.allowance(change, baseline, index == each)
                interval = statistics.difference_interval(
                    change, baseline, tested, self._paired, allowance
                )
            contribution = difference * size / float(sizes.sum())
            more = {"bytes" if self._per_byte else "tokens": size, "contribution": contribution}
            categories.append(Point(names[each], difference, interval, more))
        return categories


def window_positions(scores: Scores) -> Indices | None:
    """Return each token's position in its window, from 1, if the text was one sliding window."""
    protocol = scores.protocol
    window, stride = protocol.window, protocol.stride
    if not window or not stride or protocol.name != "heldout" or protocol.per:
        return None
    index = np.arange(len(scores.log_probs))
    return np.where(index < window, index, window - stride + (index - window) % stride) + 1


def loss_by_position(scores: Scores) -> list[tuple[float, float]]:
    """Return positions and the mean loss at each, in the bins that have enough tokens."""
    positions = window_positions(scores)
    if positions is None:
        return []
    positions, losses = positions[scores.counted], -scores.log_probs[scores.counted]
    bins = (positions - 1) // max(1, (scores.protocol.stride or 1) // 16)
    counts = np.bincount(bins)
    enough = counts >= _MIN_TOKENS_PER_POINT
    x, y = (np.bincount(bins, each)[enough] / counts[enough] for each in (positions, losses))
    return list(zip(x.tolist(), y.tolist(), strict=True))


def _like(whole: SeedLosses, part: SeedLosses) -> SeedLosses:
    return dataclasses.replace(whole, losses=part.losses, draws=part.draws, blocks=part.blocks)


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM"  # M is an accent or a vowel sign


def _kind(piece: str) -> int:
    if piece.isspace():
        return _LINE if "\n" in piece or "\r" in piece else _SPACE
    first = piece.lstrip()[0]
    if _is_letter(first):
        return _CAPITAL if first.isupper() else _FIRST_LETTER
    return {"N": _DIGIT, "P": _PUNCTUATION}.get(unicodedata.category(first)[0], _SYMBOL)
