"""Confidence intervals from a block bootstrap over the text, and from the spread between seeds.

Neighbouring tokens share a topic and are far from independent, so long blocks are resampled.
docs/comparing.md gives the method and its limits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MIN_BLOCKS, MAX_BLOCKS, MIN_BLOCK_BYTES = 10, 40, 500
_DRAWS = 4000


def block_count(text_bytes: int) -> int:
    """Return the number of blocks into which the bootstrap cuts a text of this size."""
    return max(1, min(MAX_BLOCKS, text_bytes // MIN_BLOCK_BYTES))


def t_quantile(confidence: float, degrees: float) -> float:
    """Return the t for which Student's distribution has P(|T| < t) = confidence."""
    # With t = sqrt(degrees) tan(angle), the density is proportional to cos(angle)^(degrees - 1).
    edges = np.linspace(0, math.pi / 2, 4001)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1)))
    return math.sqrt(degrees) * math.tan(np.interp(confidence * mass[-1], mass, edges))


@cache
def _block_multiplicities(count: int) -> Floats:
    """Return how often each bootstrap draw takes each of `count` blocks, as [draws, count]."""
    # RandomState, because its stream is frozen: a saved run keeps its interval.
    return np.random.RandomState(0).multinomial(count, [1 / count] * count, _DRAWS).astype(float)


def resample(nats: Floats, sizes: Floats) -> Floats | None:
    """Return the loss of each bootstrap draw, from each block's nats and size.

    The draws are the same for every model, which pairs them. Returns None if there is too little
    text, or if the loss is infinite.
    """
    count = len(nats)
    if np.count_nonzero(sizes) < MIN_BLOCKS or not np.isfinite(nats).all():
        return None
    multiplicities = _block_multiplicities(count)
    losses: Floats = multiplicities @ nats / np.maximum(multiplicities @ sizes, 1)
    # The bootstrap's variance is (n - 1) / n of the unbiased one.
    return losses * math.sqrt(count / (count - 1))


def loss_interval(nats: Floats, tokens: Floats) -> tuple[float, float] | None:
    """Return a 95% interval for one model's loss, from each block's nats and token count."""
    draws = resample(nats, tokens)
    if draws is None:
        return None
    loss, margin = nats.sum() / tokens.sum(), t_quantile(0.95, len(nats) - 1) * draws.std()
    return max(0.0, float(loss - margin)), float(loss + margin)


@dataclass(frozen=True)
class SeedLosses:
    """The losses and bootstrap draws of runs that differ only in their seed."""

    losses: Floats  # [seeds]
    draws: Floats | None  # [seeds, draws]
    blocks: int
    seed_matters: bool  # false for n-grams and pretrained models

    @property
    def has_one_seed(self) -> bool:
        """Whether the seed matters, and there is no second one to show by how much."""
        return self.seed_matters and len(self.losses) == 1

    @staticmethod
    def of(runs: Sequence[tuple[Floats, Floats]], seed_matters: bool = True) -> "SeedLosses":
        """Build this from a pair of arrays for each run: the nats and the size of each block."""
        draws = [resample(nats, sizes) for nats, sizes in runs]
        return SeedLosses(
            losses=np.array([nats.sum() / sizes.sum() for nats, sizes in runs]),
            draws=None if any(each is None for each in draws) else np.array(draws),
            blocks=len(runs[0][0]),
            seed_matters=seed_matters,
        )


def mean_interval(group: SeedLosses) -> tuple[float, float] | None:
    """Return a 95% interval for the mean loss, which counts both the text and the seeds."""
    zero = SeedLosses(np.zeros(1), np.zeros((1, _DRAWS)), group.blocks, seed_matters=False)
    interval = difference_interval(group, zero)
    return interval and (max(0.0, interval[0]), interval[1])


def difference_interval(
    a: SeedLosses, b: SeedLosses, comparisons: int = 1
) -> tuple[float, float] | None:
    """Return a 95% interval for mean(a) - mean(b), Bonferroni-corrected for `comparisons`."""
    if a.draws is None or b.draws is None:
        return None
    text_variance = float((a.draws.mean(0) - b.draws.mean(0)).var())
    variance, seed_variance = text_variance, 0.0
    # The denominator of Satterthwaite's formula: each variance squared, over its own degrees.
    denominator = text_variance**2 / (a.blocks - 1)
    for losses, draws in [(each.losses, each.draws) for each in (a, b) if len(each.losses) > 1]:
        assert draws is not None
        # A side with one seed is taken to vary as much as the other.
        weight = 1 / len(losses) + (a.has_one_seed or b.has_one_seed)
        between = float(losses.var(ddof=1))
        # Seeds also differ block by block. `text_variance` holds that part, so it is taken out.
        within = float((draws - draws.mean(0)).var(1).sum()) / (len(losses) - 1)
        variance += weight * (between - within)
        seed_variance += weight * between
        denominator += (weight * max(0.0, between - within)) ** 2 / (len(losses) - 1)
    variance = max(variance, text_variance, seed_variance)
    # A spread that is known from few seeds has few degrees of freedom, which widens the interval.
    degrees = min(a.blocks - 1, max(1.0, variance**2 / denominator)) if denominator else 1.0
    margin = t_quantile(1 - 0.05 / comparisons, degrees) * math.sqrt(variance)
    difference = float(a.losses.mean() - b.losses.mean())
    return difference - margin, difference + margin
