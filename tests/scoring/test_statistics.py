"""Seeded simulations, on losses in which neighbouring tokens are strongly correlated."""

import itertools

import numpy as np
import pytest

from heldout.scoring.scores import Scores, SourceRange
from heldout.scoring.statistics import (
    SeedLosses,
    block_count,
    difference_interval,
    loss_interval,
    mean_interval,
    seeds_needed,
    t_quantile,
)

TRIALS = 500


def correlated(random, tokens):
    """Skewed noise of mean zero, in which a token's influence fades over about 20 others."""
    shocks = random.exponential(size=tokens + 59) - 1
    return np.convolve(shocks, 0.3 * 0.95 ** np.arange(60), "valid")


def blocks(losses):
    count = block_count(len(losses))
    return losses.reshape(count, -1).sum(1), np.full(count, len(losses) / count)


def group(random, text, seeds=1, seed_spread=0.0, offset=0.0):
    """The text's difficulty, this model's own strengths on it, and each seed's noise."""
    own = text + offset + 0.3 * correlated(random, len(text))
    seed_noise = [
        random.normal(0, seed_spread) + 0.2 * correlated(random, len(text)) for _ in range(seeds)
    ]
    return SeedLosses.of([blocks(own + each) for each in seed_noise])


@pytest.mark.parametrize(
    ("confidence", "degrees", "printed"),
    [(0.95, 1, 12.706), (0.95, 2, 4.303), (0.95, 9, 2.262), (0.95, 40, 2.021), (0.999, 30, 3.646)],
)
def test_t_quantiles_match_the_printed_table(confidence, degrees, printed):
    assert t_quantile(confidence, degrees) == pytest.approx(printed, abs=2e-3)


@pytest.mark.parametrize("tokens", [5000, 20_000])
def test_an_interval_covers_the_true_loss(tokens):
    random = np.random.default_rng(0)
    found = [loss_interval(*blocks(3 + correlated(random, tokens))) for _ in range(TRIALS)]
    assert 0.92 <= np.mean([low < 3 < high for low, high in found]) <= 0.98


@pytest.mark.parametrize(
    ("seeds", "spread"),
    [
        (1, 0.0),
        (3, 0.05),
        pytest.param(3, 0.0, marks=pytest.mark.slow),
        pytest.param(5, 0.02, marks=pytest.mark.slow),
    ],
)
def test_a_paired_interval_covers_the_true_difference(seeds, spread):
    """Its misses are also how often two equal models would be called different."""
    random, covered = np.random.default_rng(1), []
    for _ in range(TRIALS):
        text = 3 + 5 * correlated(random, 10_000)
        a, b = (group(random, text, seeds, spread, offset) for offset in (0.1, 0.0))
        low, high = difference_interval(a, b)
        covered.append(low < 0.1 < high)
    assert 0.92 <= np.mean(covered) <= 0.98


def test_an_interval_over_a_few_unequal_documents_covers_the_true_loss():
    random, sizes = np.random.default_rng(8), np.array([9000.0, 6000, 3000, *[500] * 6])
    found = [loss_interval(random.normal(3, 0.2, 9) * sizes, sizes) for _ in range(TRIALS)]
    assert np.mean([low < 3 < high for low, high in found]) >= 0.92


def test_an_interval_over_seeds_covers_the_true_mean():
    random = np.random.default_rng(4)
    found = [mean_interval(group(random, 3 + correlated(random, 5000), 3, 0.1)) for _ in range(300)]
    assert 0.92 <= np.mean([low < 3 < high for low, high in found]) <= 0.98


def test_pairing_finds_a_difference_that_separate_intervals_would_miss():
    random = np.random.default_rng(2)
    text = 3 + 10 * correlated(random, 20_000)
    low, high = loss_interval(*blocks(text))
    assert high - low > 1
    assert difference_interval(group(random, text, offset=0.2), group(random, text))[0] > 0


@pytest.mark.slow
def test_many_equal_runs_rarely_yield_a_winner():
    random, corrected, naive = np.random.default_rng(3), [], []
    for _ in range(400):
        text = 3 + correlated(random, 10_000)
        best, *rest = sorted((group(random, text) for _ in range(10)), key=lambda g: g.losses[0])
        for found, pairs in (
            (corrected, len(list(itertools.combinations(range(10), 2)))),
            (naive, 1),
        ):
            found.append(any(difference_interval(each, best, pairs)[0] > 0 for each in rest))
    assert np.mean(corrected) <= 0.07 < 0.4 < np.mean(naive)


def test_too_little_text_gives_no_interval():
    short = np.ones(9), np.array([500.0] * 2 + [0.0] * 7)
    assert loss_interval(*short) is None
    assert difference_interval(SeedLosses.of([short]), SeedLosses.of([short])) is None


def arms_with_shared_seeds(random, seeds, shared, own, by_block, gain=0.1, count=20):
    """Two arms' losses on each block. A seed moves both by `shared`, and each by `own`.

    `by_block` is how much the gain varies over the text.
    """
    text = 3 + random.exponential(0.3, count)
    both = text + random.normal(0, shared, (seeds, 1)) + random.normal(0, 0.02, (seeds, count))
    arms = []
    for offset in (0, gain):
        losses = both + offset + by_block * (random.exponential(size=count) - 1)
        losses += random.normal(0, own, (seeds, 1)) + random.normal(0, 0.02, (seeds, count))
        arms.append(SeedLosses.of([(each, np.ones(count)) for each in losses], seeds=range(seeds)))
    return arms[::-1]


@pytest.mark.parametrize(
    ("seeds", "shared", "own", "by_block"),
    [
        (3, 0.05, 0.02, 0.03),  # a seed moves both arms mostly alike
        (3, 0.02, 0.007, 0.0),  # the change only draws other random numbers: the hardest case
        pytest.param(3, 0.05, 0.0, 0.03, marks=pytest.mark.slow),  # wholly alike
        pytest.param(3, 0.0, 0.05, 0.03, marks=pytest.mark.slow),  # pairing gains nothing
        pytest.param(5, 0.05, 0.02, 0.03, marks=pytest.mark.slow),
        pytest.param(10, 0.05, 0.05, 0.01, marks=pytest.mark.slow),
    ],
)
def test_an_interval_over_paired_seeds_covers_the_true_difference(seeds, shared, own, by_block):
    random = np.random.default_rng(5)
    pairs = (arms_with_shared_seeds(random, seeds, shared, own, by_block) for _ in range(2000))
    found = [difference_interval(a, b, paired=True) for a, b in pairs]
    assert 0.92 <= np.mean([low < 0.1 < high for low, high in found]) <= 0.98


@pytest.mark.slow
def test_the_advised_number_of_seeds_usually_settles_the_difference():
    random, spread = np.random.default_rng(6), {"shared": 0.05, "own": 0.02, "by_block": 0.01}
    pilots = (arms_with_shared_seeds(random, 3, **spread, gain=0.03) for _ in range(200))
    seeds = int(np.median([seeds_needed(a, b, paired=True) for a, b in pilots]))
    studies = (arms_with_shared_seeds(random, seeds, **spread, gain=0.03) for _ in range(200))
    assert 0.5 < np.mean([difference_interval(a, b, paired=True)[0] > 0 for a, b in studies]) < 0.95


@pytest.mark.parametrize(
    "sizes",
    [(16_000, 4000), pytest.param((3000, 3000, 3000, 100), marks=pytest.mark.slow)],
)
def test_sources_of_unequal_difficulty_do_not_widen_the_interval(sizes):
    random, ends, covered = np.random.default_rng(7), np.cumsum(sizes).tolist(), []
    means = np.repeat(np.arange(len(sizes)) * 2 + 3, sizes)
    spans = list(itertools.pairwise([0, *ends]))
    sources = [SourceRange(str(span), *span, *span) for span in spans]
    for _ in range(TRIALS):
        losses = means + np.concatenate([correlated(random, size) for size in sizes])
        lengths = np.ones(ends[-1], int)
        scores = Scores(b"x" * ends[-1], -losses, lengths, True, None, sources=sources)
        nats, tokens, text_bytes = scores.blocks()
        low, high = loss_interval(nats, tokens)
        covered.append(low < means.mean() < high)
    assert (nats.sum(), list(tokens)) == (pytest.approx(losses.sum()), list(text_bytes))
    assert 0.92 <= np.mean(covered) <= 0.98
