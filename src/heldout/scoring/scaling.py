"""Fits loss against training compute, to say what a change is worth and what a larger net gives.

docs/ladder.md gives the method and its limits.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from heldout.scoring.statistics import Floats, SeedLosses, seed_allowance, t_quantile

MIN_SIZES = 3  # the curve has three parameters
# How far the curve may miss a size beyond the noise of seeds, as a share of the mean step in loss.
_MOST_MISFIT = 0.05
# Sizes that happen to lie on a line do not show that it goes on. So at least this share of a
# predicted gain is in doubt.
_LEAST_DOUBT = 0.4


class Sizes(NamedTuple):
    """One arm's results, from its smallest size to its largest."""

    flops: Floats
    losses: Sequence[SeedLosses]

    @property
    def means(self) -> Floats:
        return np.array([each.mean for each in self.losses])


class Estimate(NamedTuple):
    value: float
    low: float  # the ends of its 95% interval
    high: float


class Worth(NamedTuple):
    """How many times a change's compute the baseline needs to reach the same loss."""

    mean: Estimate  # the geometric mean over the losses that both arms reach
    smallest: Estimate  # at the highest of those losses
    largest: Estimate  # at the lowest
    growth: Estimate  # the last over the one before


def fitted(flops: Floats, losses: Floats, at: Floats, least_exponent: float = -1) -> Floats:
    """Fit E + A * flops ** -exponent by least squares, and return its losses `at` these FLOPs."""

    def shapes(points: Floats, exponents: Floats) -> Floats:
        """Return [exponents, points]. As an exponent nears 0, this nears a line in log(flops)."""
        growth: Floats = np.expm1(-np.outer(exponents, np.log(points / flops[0])))
        return growth / exponents[:, None]

    # Given the exponent, the fit is linear. A negative one follows a loss that falls ever faster.
    exponents = np.linspace(least_exponent, 2, 60)
    for _ in range(3):
        own = shapes(flops, exponents)
        centred = own - own.mean(1, keepdims=True)
        slopes = centred @ losses / (centred**2).sum(1)
        best = int(np.argmax(slopes * (centred @ losses)))  # it explains the most variance
        exponent, spacing = exponents[best : best + 1], exponents[1] - exponents[0]
        exponents = np.linspace(max(least_exponent, exponent[0] - spacing), exponent[0] + spacing)
    curve: Floats = losses.mean() + slopes[best] * (shapes(at, exponent)[0] - own[best].mean())
    return curve


def fits_well(arm: Sizes) -> bool:
    """Judge by a true power law. With any exponent, a curve passes through any three sizes."""
    misses = abs(fitted(arm.flops, arm.means, arm.flops, least_exponent=1e-6) - arm.means)
    noise = np.sqrt(np.mean([_variance_of_mean(each) for each in arm.losses]))
    return bool(misses.max() <= 2 * noise + _MOST_MISFIT * abs(np.diff(arm.means)).mean())


def worth(baseline: Sizes, change: Sizes) -> Worth | None:
    """Measure the distance in compute between two falling curves, without extending either.

    Both arms have the same seeds, in one order. Returns None if they reach no loss in common.
    """
    arms = baseline, change
    if max(arm.means[-1] for arm in arms) >= min(arm.means[0] for arm in arms):
        return None
    grids = [np.geomspace(arm.flops[0], arm.flops[-1], 100) for arm in arms]

    def on_curves(means: Floats) -> Floats:
        curves = [fitted(a.flops, m, grid) for a, m, grid in zip(arms, means, grids, strict=True)]
        return _log_worth(grids, curves)

    means = np.array([arm.means for arm in arms])
    values, margins = _with_margins(on_curves, arms, counts_text=True)
    # Straight lines between the sizes show how much the result owes to the form of the curve.
    margins = np.hypot(margins, _log_worth([arm.flops for arm in arms], [*means]) - values)
    bounds = np.exp([values, values - margins, values + margins]).T
    return Worth(*(Estimate(*each) for each in bounds.tolist()))


def _log_worth(flops: Sequence[Floats], losses: Sequence[Floats]) -> Floats:
    """Return the logarithms of `Worth`'s four values, from points along each arm's curve."""
    levels = np.linspace(min(each[0] for each in losses), max(each[-1] for each in losses), 200)
    baseline, change = (
        np.interp(-levels, -own, np.log(costs)) for costs, own in zip(flops, losses, strict=True)
    )
    gaps = baseline - change
    # Each doubling of compute counts alike. Most of the fall in loss is at the smallest sizes.
    mean = np.average(gaps, weights=abs(np.gradient(baseline + change)) + 1e-12)
    return np.array([mean, gaps[0], gaps[-1], gaps[-1] - gaps[0]])


def predict(arm: Sizes, flops: float) -> Estimate:
    """Return the mean loss that as many seeds would reach with more compute, on the same text."""
    before, last = arm.flops[-2:]
    steps = math.log(flops / last) / math.log(last / before)

    def extended(means: Floats) -> Floats:
        """Return the prediction, and then that of the curve and that of the last step's line."""
        [own] = means
        curve = fitted(arm.flops, own, np.array([flops]))[0]
        line = own[-1] + steps * (own[-1] - own[-2])
        return np.array([max(curve, line), curve, line])  # no loss goes on falling ever faster

    (value, curve, line), (margin, *_) = _with_margins(extended, [arm], counts_text=False)
    # The true curve may stop bending, or bend twice as much.
    doubt = max(abs(curve - line), _LEAST_DOUBT * (arm.means[-1] - line))
    margin = math.hypot(margin, doubt, 2 * math.sqrt(_variance_of_mean(arm.losses[-1])))
    return Estimate(float(value), max(0.0, float(value - margin)), float(value + margin))


def _with_margins(
    statistics: Callable[[Floats], Floats], arms: Sequence[Sizes], counts_text: bool
) -> tuple[Floats, Floats]:
    """Return functions of the [arms, sizes] mean losses, and half of each one's 95% interval.

    This is the delta method. Arms are paired by their seeds at each size.
    """
    means = np.array([arm.means for arm in arms])
    values, step = statistics(means), 0.003 * np.ptp(means)
    nudges = step * np.eye(means.size).reshape(-1, *means.shape)
    slopes = np.array([(statistics(means + each) - values) / step for each in nudges])
    cells = [each for arm in arms for each in arm.losses]  # slopes is [cells, statistics]

    text = np.zeros_like(values)
    draws = [each.draws.mean(0) for each in cells if each.draws is not None]
    if counts_text and len(draws) == len(cells):
        text = (slopes.T @ np.array(draws)).var(1)
    if (seeds := len(cells[0].losses)) == 1:
        return values, 2 * np.sqrt(text + slopes.T**2 @ [*map(_variance_of_mean, cells)])

    effects = slopes[..., None] * np.array([each.losses for each in cells])[:, None]
    effects = effects.reshape(*means.shape, -1, seeds).sum(0)  # [sizes, statistics, seeds]
    by_size = effects.var(-1, ddof=1) / seeds
    # A seed may bring the same luck to every size, which the second variance would show.
    of_seeds = np.maximum(by_size.sum(0), effects.sum(0).var(-1, ddof=1) / seeds)
    # Satterthwaite's formula: each size adds to what is known of the spread between seeds.
    shares = by_size / np.maximum(by_size.sum(0), 1e-30)
    degrees = (seeds - 1) / np.maximum((shares**2).sum(0), 1 / len(shares))
    quantiles = np.array([t_quantile(0.95, round(each, 1)) for each in degrees])
    return values, np.sqrt(quantiles**2 * of_seeds + 2**2 * text)


def _variance_of_mean(losses: SeedLosses) -> float:
    if losses.spread is None:  # the allowance is for two nets that disagree as much as any do
        return seed_allowance(losses, losses, math.inf) / 2
    return losses.spread**2 / len(losses.losses)
