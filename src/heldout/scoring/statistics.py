"""Intervals from a bootstrap over blocks of text, and from the spread between seeds.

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
    return max(1, min(MAX_BLOCKS, text_bytes // MIN_BLOCK_BYTES))


def t_quantile(confidence: float, degrees: float) -> float:
    """The t for which Student's distribution has P(|T| < t) = confidence."""
    # With t = sqrt(degrees) tan(angle), the density is proportional to cos(angle)^(degrees - 1).
    edges = np.linspace(0, math.pi / 2, 4001)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1)))
    return math.sqrt(degrees) * math.tan(np.interp(confidence * mass[-1], mass, edges))


@cache
def _copies(count: int) -> Floats:
    """[draws, count]: how often each draw takes each block."""
    # RandomState, because its stream is frozen: a saved run keeps its interval.
    return np.random.RandomState(0).multinomial(count, [1 / count] * count, _DRAWS).astype(float)


def resample(nats: Floats, sizes: Floats) -> Floats | None:
    """[draws] losses of resampled texts. The draws are the same for every model, which pairs them.

    None if there is too little text, or if the loss is infinite.
    """
    count = len(nats)
    if np.count_nonzero(sizes) < MIN_BLOCKS or not np.isfinite(nats).all():
        return None
    copies = _copies(count)
    losses: Floats = copies @ nats / np.maximum(copies @ sizes, 1)
    # The bootstrap's variance is (n - 1) / n of the unbiased one.
    return losses * math.sqrt(count / (count - 1))


def loss_interval(nats: Floats, tokens: Floats) -> tuple[float, float] | None:
    draws = resample(nats, tokens)
    if draws is None:
        return None
    loss, half = nats.sum() / tokens.sum(), t_quantile(0.95, len(nats) - 1) * draws.std()
    return max(0.0, float(loss - half)), float(loss + half)


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    losses: Floats  # [seeds]
    draws: Floats | None  # [seeds, draws]
    blocks: int
    seed_matters: bool  # false for counted and pretrained models

    @staticmethod
    def of(runs: Sequence[tuple[Floats, Floats]], seed_matters: bool = True) -> "Group":
        """From each run's nats and size for each block."""
        draws = [resample(nats, sizes) for nats, sizes in runs]
        return Group(
            losses=np.array([nats.sum() / sizes.sum() for nats, sizes in runs]),
            draws=None if any(each is None for each in draws) else np.array(draws),
            blocks=len(runs[0][0]),
            seed_matters=seed_matters,
        )


def difference_interval(a: Group, b: Group, comparisons: int = 1) -> tuple[float, float] | None:
    """An interval for mean(a) - mean(b). `comparisons` of them hold together 95% of the time."""
    if a.draws is None or b.draws is None:
        return None
    text = float((a.draws.mean(0) - b.draws.mean(0)).var())
    variance, seeds_alone, unsureness = text, 0.0, text**2 / (a.blocks - 1)
    seeded = [(group.losses, group.draws) for group in (a, b) if len(group.losses) > 1]
    for losses, draws in seeded:
        assert draws is not None
        # A side with one seed is taken to vary as much as the other.
        weight = 1 / len(losses) + any(g.seed_matters and len(g.losses) == 1 for g in (a, b))
        between = float(losses.var(ddof=1))
        # Seeds also differ block by block. `text` holds that part already, so it is taken out.
        within = float((draws - draws.mean(0)).var(1).sum()) / (len(losses) - 1)
        variance += weight * (between - within)
        seeds_alone += weight * between
        unsureness += (weight * max(0.0, between - within)) ** 2 / (len(losses) - 1)
    variance = max(variance, text, seeds_alone)
    # Satterthwaite's degrees of freedom: a spread known from few seeds widens the interval.
    degrees = min(a.blocks - 1, max(1.0, variance**2 / unsureness)) if unsureness else 1.0
    half = t_quantile(1 - 0.05 / comparisons, degrees) * math.sqrt(variance)
    difference = float(a.losses.mean() - b.losses.mean())
    return difference - half, difference + half
