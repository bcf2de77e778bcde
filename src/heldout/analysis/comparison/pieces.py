"""Cuts a text into the same pieces for two models, so that their losses can be set side by side.

A piece ends at each character boundary where both end a token. With one tokenizer it is a token, or
a character that takes several. The pieces' differences add up to the difference on the whole text.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from heldout.scoring import statistics
from heldout.scoring.model import Mask
from heldout.scoring.scores import Scores
from heldout.scoring.statistics import Floats, SeedLosses


class Pieces:
    """The losses of two rows on each piece, for each of their seeds. What is left out has none."""

    def __init__(self, a: Sequence[Scores], b: Sequence[Scores], per_byte: bool = False) -> None:
        self.text, self.ends = a[0].text, _shared_ends(a[0], b[0])  # [pieces], byte offsets
        self._nats_per_unit = unit = math.log(2) if per_byte else 1
        self.sides = [  # each [seeds, pieces], in nats or bits
            np.array([self.totals(e, np.where(e.counted, -e.log_probs, 0)) for e in side]) / unit
            for side in (a, b)
        ]
        with np.errstate(invalid="ignore"):  # both may have an infinite loss
            self.values: Floats = self.sides[0].mean(0) - self.sides[1].mean(0)
        self.tokens = self.sizes = self.totals(b[0], b[0].counted)
        if per_byte:
            starts, left_out = np.append(0, self.ends[:-1]), b[0].left_out
            omitted = 0 if left_out is None else np.add.reduceat(left_out, starts, dtype=np.int64)
            self.sizes = (self.ends - starts - omitted).astype(float)

    def texts(self, part: slice = slice(None)) -> Iterator[str]:
        offsets = [int(self.ends[part.start - 1]) if part.start else 0, *self.ends[part].tolist()]
        return (self.text[low:high].decode() for low, high in pairwise(offsets))

    def totals(self, scores: Scores, values: NDArray[np.generic]) -> Floats:
        """Return [pieces]: the sums of a value that each of these scores' tokens has."""
        pieces = np.searchsorted(self.ends[:-1], scores.byte_ends())
        return np.bincount(pieces, values.astype(float), len(self.ends)).astype(float)

    def allowance(self, a: SeedLosses, b: SeedLosses, part: Mask) -> float:
        """Return the variance to allow for seeds that were not trained, on some of the pieces."""
        values, sizes, tokens = self.values[part], self.sizes[part], self.tokens[part].sum()
        if not (statistics.needs_allowance(a, b) and tokens and np.isfinite(values).all()):
            return 0
        deviations = (values - sizes * values.sum() / sizes.sum()) * self._nats_per_unit
        disagreement = math.sqrt(deviations @ deviations / tokens)
        share = tokens / self.tokens.sum()
        to_unit = tokens / sizes.sum() / self._nats_per_unit
        return float(statistics.seed_allowance(a, b, disagreement, share) * to_unit**2)


def _shared_ends(a: Scores, b: Scores) -> NDArray[np.int64]:
    """Return the offsets at which both end a token and a character, and last the text's end."""
    ours, theirs = a.byte_ends(), b.byte_ends()
    is_shared = np.zeros((2, len(a.text) + 1), bool)
    is_shared[0, ours] = is_shared[1, theirs] = True
    last = min(ours[-1], theirs[-1])
    starts_character = np.frombuffer(a.text, np.uint8)[1:last] & 0xC0 != 0x80
    inner = np.flatnonzero(is_shared[:, 1:last].all(0) & starts_character) + 1
    return np.append(inner, len(a.text))
