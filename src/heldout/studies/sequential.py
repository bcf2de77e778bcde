"""The rule by which `heldout try` trains another seed, keeps an attempt or discards it.

docs/try.md explains it, and `scripts/benchmark_attempts.py simulate` measures its error rates.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from heldout.scoring.statistics import SeedLosses, t_quantile

BASELINE_SEEDS, LEAST_SEEDS, MOST_SEEDS, MOST_SEEDS_OF_BEST = 3, 2, 6, 10
_LEVEL = 0.99  # of each look's interval, so that those of all looks hold together at 95%
_LEAST_CHANCE = 0.1  # of being kept in the end, below which an attempt gets no further seed
_POOLED_ATTEMPTS = 12  # the latest ones, since the spread drifts as the settings change
_UNSTABLE = 4  # times the best's spread, beyond which an attempt's says nothing of the others'

Losses = Sequence[float]  # one for each seed


class Spread(NamedTuple):
    """The standard deviation between seeds, as a share of the loss so that it suits any unit."""

    share: float
    degrees: int

    @staticmethod
    def of(*groups: Losses) -> "Spread":
        squares = sum(len(each) * np.var(each) / np.mean(each) ** 2 for each in groups)
        degrees = sum(len(each) - 1 for each in groups)
        return Spread(math.sqrt(squares / degrees), degrees)

    @staticmethod
    def pooled(own: Losses, best: Losses, others: Sequence[Losses]) -> "Spread":
        limit = _UNSTABLE * Spread.of(best).share
        stable = [each for each in others if len(each) > 1 and Spread.of(each).share <= limit]
        pooled = Spread.of(own, best, *stable[-_POOLED_ATTEMPTS:])
        # The attempt itself may be less stable than those before it.
        return Spread(max(pooled.share, Spread.of(own, best).share), pooled.degrees)

    def explains(self, loss: float, earlier: Losses) -> bool:
        """Tell whether a new seed is in the prediction interval of earlier ones, up to rounding."""
        margin = t_quantile(_LEVEL, self.degrees) * self.share * math.sqrt(1 + 1 / len(earlier))
        return bool(abs(loss / np.mean(earlier) - 1) <= max(margin, 1e-3))


class Look(NamedTuple):
    difference: float
    interval: list[float]
    step: Literal["kept", "discarded", "train attempt", "train best"]


def look(own: Losses, best: Losses, is_fresh: bool, spread: Spread, of_text: float = 0) -> Look:
    """Judge an attempt by its seeds so far. It is kept only if its whole interval is below 0.

    The seeds for which the best was kept flatter it. They are enough to discard a clear loser, and
    anything else needs `best` to hold later ones (`is_fresh`). `of_text` is from `text_margin`.
    """
    difference, of_seed = float(np.mean(own) - np.mean(best)), spread.share * float(np.mean(best))

    def margin(seeds: int, of_best: int) -> float:
        t = t_quantile(_LEVEL, spread.degrees + seeds - len(own) + of_best - len(best))
        return math.hypot(t * of_seed * math.sqrt(1 / seeds + 1 / of_best), of_text)

    interval = [difference + sign * margin(len(own), len(best)) for sign in (-1, 1)]
    # Further seeds could move the difference by `luck`, and would narrow its interval.
    in_the_end = MOST_SEEDS, max(MOST_SEEDS, len(best))
    unsettled = max(0, 1 / len(own) + 1 / len(best) - sum(1 / each for each in in_the_end))
    luck = t_quantile(1 - 2 * _LEAST_CHANCE, spread.degrees) * of_seed * math.sqrt(unsettled)
    if interval[1] < 0 and is_fresh and len(own) >= LEAST_SEEDS:
        return Look(difference, interval, "kept")
    if interval[1] >= 0 and difference - luck + margin(*in_the_end) >= 0:
        return Look(difference, interval, "discarded")
    # The best stays ahead in seeds, since they serve every later attempt too.
    if not is_fresh or len(best) < min(MOST_SEEDS_OF_BEST, len(own) + 2):
        return Look(difference, interval, "train best")
    return Look(difference, interval, "train attempt" if len(own) < MOST_SEEDS else "discarded")


def text_margin(a: SeedLosses, b: SeedLosses) -> float:
    """Return how far the difference could move on other text, beyond what the seeds explain."""
    if a.draws is None or b.draws is None:
        return 0
    sides = a.draws, b.draws  # [seeds, draws] each
    within = sum((e - e.mean(0)).var(1).sum() for e in sides) / sum(len(e) - 1 for e in sides)
    variance = (a.draws.mean(0) - b.draws.mean(0)).var() - within * sum(1 / len(e) for e in sides)
    return t_quantile(0.95, a.blocks - 1) * math.sqrt(max(0, variance))
