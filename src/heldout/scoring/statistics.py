"""Confidence intervals from a block bootstrap over the text, and from the spread between seeds.

Neighbouring tokens share a topic and are far from independent, so long blocks are resampled.
docs/comparing.md gives the method and its limits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MIN_BLOCKS, MAX_BLOCKS, MIN_BLOCK_BYTES = 10, 40, 500
MIN_TEXT_BYTES = MIN_BLOCKS * MIN_BLOCK_BYTES  # a shorter text gets no interval
_FEWEST_FILLED_BLOCKS = 3  # blocks that follow long documents may be few, and some empty
_DRAWS = 4000
_SEED_COUNTS = (*range(3, 11), 12, 15, 20, 25, 30, 40, 50, 75, 100, 200, 500, 1000, 10_000)
# The least that suffices for each calibration set of `scripts/benchmark_study.py one_seed`.
_SEED_NOISE = 0.7
_MOST_DISAGREEMENT = 0.7  # between two seeds, in nats on a token
_Z_FOR_POWER = 0.84  # the 80% quantile of the normal distribution


def block_count(text_bytes: int) -> int:
    """Return the number of blocks into which the bootstrap cuts a text of this size."""
    return max(1, min(MAX_BLOCKS, text_bytes // MIN_BLOCK_BYTES))


@lru_cache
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


def effective_count(sizes: Floats) -> int:
    """Return how many equal blocks tell as much as these, of which some may be long documents."""
    count = sizes.sum() ** 2 / max(1, (sizes**2).sum())  # Kish's formula
    return max(_FEWEST_FILLED_BLOCKS, round(count))


def resample(nats: Floats, sizes: Floats) -> Floats | None:
    """Return the loss of each bootstrap draw, from each block's nats and size.

    The draws are the same for every model, which pairs them. Returns None if there is too little
    text, or if the loss is infinite.
    """
    count = len(nats)
    if np.count_nonzero(sizes) < _FEWEST_FILLED_BLOCKS or not np.isfinite(nats).all():
        return None
    multiplicities = _block_multiplicities(count)
    losses: Floats = multiplicities @ nats / np.maximum(multiplicities @ sizes, 1)
    # The bootstrap's variance is (n - 1) / n of the unbiased one.
    return losses * math.sqrt((effective := effective_count(sizes)) / (effective - 1))


def loss_interval(nats: Floats, tokens: Floats) -> tuple[float, float] | None:
    """Return a 95% interval for one model's loss, from each block's nats and token count."""
    if not tokens.any():
        return None
    return mean_interval(SeedLosses.of([(nats, tokens)], seed_matters=False))


@dataclass(frozen=True)
class SeedLosses:
    """The losses and bootstrap draws of runs that differ only in their seed."""

    losses: Floats  # [seeds]
    draws: Floats | None  # [seeds, draws]
    blocks: int
    seed_matters: bool  # false for n-grams and pretrained models
    seeds: Sequence[int | None] = ()  # which seed each loss is from, if they are to be paired
    train_tokens: float = 0  # of each run, or 0 if that is not known

    @property
    def mean(self) -> float:
        return float(self.losses.mean())

    @property
    def spread(self) -> float | None:
        """The standard deviation between the seeds, if there are several and it is finite."""
        has_spread = len(self.losses) > 1 and math.isfinite(self.mean)
        return float(self.losses.std(ddof=1)) if has_spread else None

    @property
    def has_one_seed(self) -> bool:
        """Whether the seed matters, and there is no second one to show by how much."""
        return self.seed_matters and len(self.losses) == 1

    @staticmethod
    def of(
        runs: Sequence[tuple[Floats, Floats]],
        seed_matters: bool = True,
        seeds: Sequence[int | None] = (),
        train_tokens: float = 0,
    ) -> "SeedLosses":
        """Build this from a pair of arrays for each run: the nats and the size of each block."""
        draws = [resample(nats, sizes) for nats, sizes in runs]
        return SeedLosses(
            losses=np.array([nats.sum() / sizes.sum() for nats, sizes in runs]),
            draws=None if any(each is None for each in draws) else np.array(draws),
            blocks=effective_count(runs[0][1]),
            seed_matters=seed_matters,
            seeds=seeds,
            train_tokens=train_tokens,
        )


def mean_interval(group: SeedLosses) -> tuple[float, float] | None:
    """Return a 95% interval for the mean loss, which counts both the text and the seeds."""
    zero = SeedLosses(np.zeros(1), np.zeros((1, _DRAWS)), group.blocks, seed_matters=False)
    interval = difference_interval(group, zero)
    return interval and (max(0.0, interval[0]), interval[1])


def needs_allowance(a: SeedLosses, b: SeedLosses) -> bool:
    """Tell whether seeds matter, and neither side has a second one to show by how much."""
    return (a.has_one_seed or b.has_one_seed) and len(a.losses) == len(b.losses)


def seed_allowance(a: SeedLosses, b: SeedLosses, disagreement: float, share: float = 1) -> float:
    """Return the variance, in nats per token, that other seeds would give to mean(a) - mean(b).

    `disagreement` is the standard deviation of the two's difference on a token. If the change does
    nothing, that is all due to the seeds, and a part of it does not average out over any length of
    text. The part shrinks slowly with training, and is larger on a small `share` of the tokens.
    """
    trained = [max(side.train_tokens, 1000) for side in (a, b) if side.has_one_seed]
    noise = _SEED_NOISE * min(disagreement, _MOST_DISAGREEMENT)
    return sum(noise**2 / math.sqrt(each) for each in trained) / share


def difference_interval(
    a: SeedLosses, b: SeedLosses, comparisons: int = 1, paired: bool = False, allowance: float = 0
) -> tuple[float, float] | None:
    """Return a 95% interval for mean(a) - mean(b), Bonferroni-corrected for `comparisons`.

    With `paired`, both have the same seeds, and each seed's difference is one observation.
    `allowance` is a variance that the losses do not show.
    """
    if a.draws is None or b.draws is None:
        return None
    variance = _Variance.of(a, b, paired)
    margin = replace(variance, text=variance.text + allowance).margin(1 - 0.05 / comparisons)
    difference = a.mean - b.mean
    return difference - margin, difference + margin


def seeds_needed(
    a: SeedLosses,
    b: SeedLosses,
    comparisons: int = 1,
    paired: bool = False,
    min_effect: float | None = None,
) -> float | None:
    """Estimate how many seeds on each side would give the observed difference a verdict.

    That is an interval without zero, or one within `min_effect`, four times out of five. The result
    is infinite if the text alone leaves too much doubt, and None if no side has a second seed.
    """
    variance, confidence = _Variance.of(a, b, paired), 1 - 0.05 / comparisons
    if not variance.seeds and (a.seed_matters or b.seed_matters):
        return None
    size = abs(a.mean - b.mean)
    room = max(size, (min_effect or 0) - size)
    most = max(len(a.losses), len(b.losses))
    for count in _SEED_COUNTS if variance.seeds else ():
        planned = variance.with_seeds(count)
        needed = planned.margin(confidence) + _Z_FOR_POWER * math.sqrt(planned.of_seeds)
        if count >= most + (len(a.losses) == len(b.losses)) and needed < room:
            return count
    return math.inf


@dataclass(frozen=True)
class _SeedSpread:
    """How the seeds of one side, or the differences of paired seeds, vary."""

    count: int
    between: float  # the variance of a seed's loss
    within: float  # the part of it that the blocks show, since seeds also differ block by block
    has_twin: bool  # whether a side with one seed is taken to vary as much

    @property
    def weight(self) -> float:
        return 1 / self.count + self.has_twin


@dataclass(frozen=True)
class _Variance:
    """The parts of the variance of a difference between two mean losses."""

    text: float  # from the bootstrap, so it includes each side's `within`
    blocks: int
    seeds: list[_SeedSpread]
    is_paired: bool

    @staticmethod
    def of(a: SeedLosses, b: SeedLosses, paired: bool) -> "_Variance":
        assert a.draws is not None
        assert b.draws is not None
        sides = [(a.losses, a.draws), (b.losses, b.draws)]
        if paired:
            order = [b.seeds.index(seed) for seed in a.seeds] or slice(None)
            sides = [(a.losses - b.losses[order], a.draws - b.draws[order])]
        spreads = [
            _SeedSpread(
                count=len(losses),
                between=float(losses.var(ddof=1)),
                within=float((draws - draws.mean(0)).var(1).sum()) / (len(losses) - 1),
                has_twin=a.has_one_seed or b.has_one_seed,
            )
            for losses, draws in sides
            if len(losses) > 1
        ]
        text = float((a.draws.mean(0) - b.draws.mean(0)).var())
        return _Variance(text, a.blocks, spreads, paired)

    @property
    def of_seeds(self) -> float:
        return sum(each.weight * each.between for each in self.seeds)

    def with_seeds(self, count: int) -> "_Variance":
        """Return the variance to expect on this text with `count` seeds on each side."""
        spreads = [
            replace(each, count=count, has_twin=False)
            for each in self.seeds
            for _ in range(1 + each.has_twin)
        ]
        before, after = (sum(e.weight * e.within for e in each) for each in (self.seeds, spreads))
        return replace(self, text=max(0.0, self.text - before) + after, seeds=spreads)

    def margin(self, confidence: float) -> float:
        """Return half the width of the interval."""
        beyond_text = [each.weight * (each.between - each.within) for each in self.seeds]
        variance = max(self.text + sum(beyond_text), self.text, self.of_seeds)
        if self.is_paired:
            return self._paired_margin(confidence, variance)
        # Satterthwaite's formula: a spread that is known from few seeds widens the interval.
        denominator = self.text**2 / (self.blocks - 1) + sum(
            max(0.0, part) ** 2 / (each.count - 1)
            for part, each in zip(beyond_text, self.seeds, strict=True)
        )
        degrees = min(self.blocks - 1, max(1.0, variance**2 / denominator)) if denominator else 1.0
        return t_quantile(confidence, degrees) * math.sqrt(variance)

    def _paired_margin(self, confidence: float, variance: float) -> float:
        """Weigh each part of the variance by its own t quantile, as Banerjee's interval does.

        Pairing halves the seeds' degrees of freedom. With three seeds, Satterthwaite's formula then
        covers as little as 89%, since it trusts a spread that came out small by chance. For the
        same reason, only (n - 1) / n of what the blocks show is taken off the seeds' part.
        """
        [seeds] = self.seeds
        t_text, t_seeds = (t_quantile(confidence, n - 1) for n in (self.blocks, seeds.count))
        of_seeds = seeds.weight * max(0.0, seeds.between - seeds.within * (1 - 1 / seeds.count))
        return math.sqrt(t_text**2 * variance + max(0.0, t_seeds**2 - t_text**2) * of_seeds)
